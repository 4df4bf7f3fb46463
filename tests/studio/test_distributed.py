"""Both methods in nerfstudio's training loop, as two processes with the gloo backend."""

from unittest import mock

import pytest
import torch
from nerfstudio.pipelines import base_pipeline
from torch import distributed, multiprocessing

from nerfstudio_protect.demo.nerf import train_nerfacto
from nerfstudio_protect.studio.aegis import config as aegis_config
from nerfstudio_protect.studio.aegis.api import open_protected
from nerfstudio_protect.watermark.keys import create_key, load_key
from nerfstudio_protect.watermark.ledger import Ledger
from tests.aegis.helpers import BLOBS, TINY_NERFACTO, TOY, create_upstream_config, write_ball_dataset
from tests.studio.ngsmarker.runs import create_config, find_buyers, write_small_dataset


def run_worker(rank, configs, directory):
    """Replace nerfstudio's worker, which requires CUDA and passes CUDA device IDs to torch.distributed."""
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{directory}/rendezvous", world_size=2, rank=rank)
    original_init, barrier = base_pipeline.DDP.__init__, distributed.barrier

    def initialize_on_cpu(*arguments, device_ids=None, **options):
        original_init(*arguments, **options)

    with (
        mock.patch.object(base_pipeline.DDP, "__init__", initialize_on_cpu),
        mock.patch.object(distributed, "barrier", lambda **_: barrier()),
    ):
        for config in configs:
            torch.manual_seed(config.machine.seed + rank)
            trainer = config.setup(local_rank=rank, world_size=2)
            trainer.setup()
            trainer.train()
            parameters = dict(trainer.pipeline.model.named_parameters())
            image_order = getattr(trainer.pipeline.datamanager, "train_unseen_cameras", None)
            torch.save((parameters, image_order), directory / f"{config.method_name}-{rank}.pt")
            barrier()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    dataset, key = write_small_dataset(directory / "toadstools"), create_key(directory / "studio.key")
    splat_config = create_config(dataset, directory, key=key.path, message="ACME")
    write_ball_dataset(directory / "ball")
    base_config = create_upstream_config("nerfacto", directory / "ball", directory, **TINY_NERFACTO)
    nerf_config = aegis_config.create_default_config()
    nerf_config.output_dir, nerf_config.machine.device_type, nerf_config.vis = directory, "cpu", "none"
    nerf_config.pipeline = aegis_config.AegisPipelineConfig(
        base_run=train_nerfacto(base_config, 150, 256), targets=(TOY, BLOBS), closeness=32, minutes=0.05
    )
    for config in (splat_config, nerf_config):
        config.machine.num_devices = 2
        config.set_timestamp()
        config.save_config()
    multiprocessing.spawn(run_worker, ([splat_config, nerf_config], directory), nprocs=2)
    return directory, splat_config, nerf_config


def load_replicas(directory, config):
    """Assert that both ranks have equal parameters. Return these, and the order of images of each rank."""
    parameters, image_orders = zip(
        *(torch.load(directory / f"{config.method_name}-{rank}.pt") for rank in (0, 1)), strict=True
    )
    torch.testing.assert_close(*parameters, atol=0, rtol=0)
    return parameters[0], image_orders


def test_the_ranks_train_one_splat_on_different_images(runs):
    directory, config, _ = runs
    parameters, image_orders = load_replicas(directory, config)
    assert image_orders[0] != image_orders[1]
    assert len(parameters["gauss_params.means"]) != config.pipeline.model.num_random
    key = load_key(directory / "studio.key")
    assert find_buyers(config.get_base_dir() / "splat.ply", key) == ["ACME"]
    assert len(Ledger(key).entries()) == 1


def test_the_ranks_train_one_protection(runs):
    directory, _, config = runs
    parameters, _ = load_replicas(directory, config)
    scene = open_protected(config.get_base_dir()).scene.cpu()
    assert scene.finished
    assert torch.equal(scene.volume.perturbation, parameters["scene.volume.perturbation"])
    assert parameters["scene.volume.perturbation"].abs().max() > 0
    assert parameters["scene.protection.perturbation.view.weight"].abs().max() > 0
