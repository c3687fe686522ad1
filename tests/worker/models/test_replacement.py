"""Whether other weights fit, for every family."""

import pytest
from transformers import AutoConfig

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.checkpoint import fetch_metadata
from kvmesh.worker.models.replacement import check_fit, check_same_model, shapes_of
from tests.support.checkpoints import FAMILIES, tiny_checkpoint


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_fits_its_own_model_until_a_tensor_is_wider(family):
    config = ServeConfig(model=str(folder := tiny_checkpoint(family)))
    served = shapes_of([*folder.glob("*.safetensors")])
    check_same_model(config, config)
    check_fit(config, "cpu", served, {})
    name = max(name for name in served if ".1." in name and name.endswith("weight"))
    kind, shape = served[name]
    with pytest.raises(StartupError, match="shape"):
        check_fit(config, "cpu", served | {name: (kind, (*shape[:-1], shape[-1] + 1))}, served)


@pytest.mark.parametrize("model", [ServeConfig().model, "openai-community/gpt2"])
def test_a_published_config_means_the_same_once_a_trainer_has_saved_it(model, tmp_path):
    config, saved = ServeConfig(model=model), ServeConfig(model=str(tmp_path))
    fields = AutoConfig.from_pretrained(fetch_metadata(config), dtype="float32")
    fields.save_pretrained(tmp_path)
    check_same_model(config, saved)
    fields.num_hidden_layers -= 1
    fields.save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="differ in layers"):
        check_same_model(config, saved)
