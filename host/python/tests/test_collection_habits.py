"""What a script does to a model holds for one whose table is in a collection too."""

# ruff: noqa: F401

import pytest
import torch
import twins
from harness import command
from test_gradients import (
    test_a_discarded_gradient_is_gone,
    test_a_grad_scaler_unscales_rows_and_skips_a_step_that_overflows,
    test_a_padding_row_keeps_the_values_of_a_warm_start,
    test_clipping_has_one_norm_over_rows_and_dense_weights,
    test_freezing_reaches_the_rows,
    test_hooks_see_and_change_the_gradient_of_a_whole_backward_pass,
    test_only_no_grad_stops_gradients,
)
from test_rates import test_a_scheduler_moves_the_rate_of_rows_and_dense_weights
from test_restarts import (
    test_a_killed_trainer_goes_on_with_buffers_optimizer_and_schedule,
    test_a_resumed_job_goes_on_as_if_it_had_not_ended,
    test_an_evaluator_is_never_behind_its_rows,
    test_an_export_has_the_statistics_and_fills_a_model_on_any_device,
)
from test_state import (
    test_a_copy_stays_as_it_was_and_needs_no_job,
    test_a_state_that_is_loaded_again_is_the_model_for_all,
)
from test_steps import (
    test_a_change_in_place_between_steps_holds,
    test_a_compiled_model_with_padding_trains,
    test_a_local_optimizer_needs_no_step_of_the_job,
    test_a_model_under_ddp_trains_and_keeps_its_names,
)
from torch import nn

from sateen.torch import EmbeddingBagCollection, load_export


@pytest.fixture(autouse=True)
def in_collection(monkeypatch):
    monkeypatch.setenv("IN_COLLECTION", "1")


@pytest.fixture
def job(join):
    return join(twins.settings())


def test_these_models_are_collections(job):
    assert type(twins.model(job)) is twins.InCollection


def test_an_export_gives_plain_bags_the_values_of_ids_without_a_row(job):
    tables = EmbeddingBagCollection(job, {"user": 2, "item": 3})
    tables({"user": torch.tensor([1]), "item": torch.tensor([2])}).values().sum().backward()
    job.step()
    command("checkpoint", "export", str(job.save()), "export")
    widths = {"user": 2, "item": 3}
    plain = nn.ModuleDict({name: nn.EmbeddingBag(1, it, mode="sum") for name, it in widths.items()})
    load_export(plain, "export")
    ids = torch.tensor([[1, 2, 2**60]])
    expected = {name: bag(ids) for name, bag in plain.items()}
    torch.testing.assert_close(tables(dict.fromkeys(widths, ids)).to_dict(), expected)
