"""Loading of a NeRF run of one of nerfstudio's own methods, such as a baked release."""

from pathlib import Path

from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManagerConfig
from nerfstudio.models.splatfacto import SplatfactoModelConfig
from nerfstudio.pipelines.base_pipeline import VanillaPipeline, VanillaPipelineConfig

from nerfstudio_protect.errors import RunError
from nerfstudio_protect.studio.aegis.datamanager import CameraDataManager
from nerfstudio_protect.studio.checkpoints import load_model_state
from nerfstudio_protect.studio.runs import read_run
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips
from nerfstudio_protect.utils.device import get_default_device


def open_upstream_run(run: str | Path) -> VanillaPipeline:
    """Load the model and the cameras of a NeRF run, without its images.

    Args:
        run: The run's config.yml, or its directory.

    Returns:
        A pipeline in evaluation mode on the default device, whose `datamanager` is a `CameraDataManager`.

    Raises:
        RunError: The run is not a NeRF, its dataset is missing, or its checkpoint does not match its config.
    """
    stored_run = read_run(run)
    model_config, source = stored_run.config.pipeline.model, stored_run.config.pipeline.datamanager
    if isinstance(model_config, SplatfactoModelConfig) or not hasattr(source, "dataparser"):
        raise RunError(
            f"{run} is a run of {stored_run.config.method_name}; expected a NeRF that was trained from images"
        )
    if not source.data.exists():
        raise RunError(f"cannot find {source.data}, which contains the cameras of {run}")
    datamanager_config = VanillaDataManagerConfig(
        _target=CameraDataManager,
        data=source.data,
        dataparser=source.dataparser,
        camera_res_scale_factor=getattr(source, "camera_res_scale_factor", 1.0),
    )
    config = VanillaPipelineConfig(datamanager=datamanager_config, model=model_config)
    with defer_lpips():
        pipeline = config.setup(device=get_default_device(), test_mode="test")
    pipeline.model.update_to_step(stored_run.step)
    load_model_state(pipeline.model, stored_run.model_state, stored_run.checkpoint_path)
    return pipeline.eval()
