"""Entry points of ns-train. Every nerfstudio command imports this module, so its imports must stay inexpensive."""

from nerfstudio.plugins.types import MethodSpecification

from nerfstudio_protect.studio.aegis import config as aegis_config
from nerfstudio_protect.studio.ngsmarker import config as ngsmarker_config
from nerfstudio_protect.studio.workarounds.camera_path_splines import restore_row_stack
from nerfstudio_protect.studio.workarounds.command_errors import install_exception_hook
from nerfstudio_protect.studio.workarounds.numpy_scalars import allow_numpy_scalars
from nerfstudio_protect.studio.workarounds.tinycudann import install_checkpoint_validation

install_exception_hook()
allow_numpy_scalars()
install_checkpoint_validation()
restore_row_stack()

splatfacto_ngsmarker = MethodSpecification(
    ngsmarker_config.create_default_config(), "Splatfacto with a keyed watermark in its Gaussians."
)
aegis_nerfacto = MethodSpecification(
    aegis_config.create_default_config(), "Protects any finished NeRF from image models and 3D detectors."
)
