from importlib import metadata

from packaging.requirements import Requirement

from deploy.release import LEAST_TORCH


def test_opacus_is_content_with_the_oldest_torch_and_numpy():
    """Or pip would replace a Jetson's own build."""
    wanted = {
        each.name: each for each in map(Requirement, metadata.requires("opacus")) if not each.marker
    }
    assert ".".join(map(str, LEAST_TORCH)) in wanted["torch"].specifier
    assert "1.23" in wanted["numpy"].specifier
