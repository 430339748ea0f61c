import pytest
import torch

from bertforge.kernels.selection.candidates import Candidate, candidates_for, with_candidates
from bertforge.kernels.selection.self_check import LOCAL, PRE_NORM_OPERATIONS, Workload, cases_of
from bertforge.kernels.sets import TORCH
from bertforge.kernels.triton_set import TRITON

WORK = Workload(16, 1, 24, 64, 0.0, torch.bfloat16, PRE_NORM_OPERATIONS, window=8, has_biases=False)


@pytest.mark.parametrize("operation", [LOCAL, "rotary_attend", "add_norm", "gated_expand"])
def test_every_candidate_of_a_pre_norm_model_agrees_with_the_reference(operation, device):
    candidates = candidates_for(TRITON, WORK, 1024, device)[operation]
    assert len({candidate.name for candidate in candidates}) == len(candidates) > 2
    case = cases_of(operation, WORK, device, longest=20)[0]
    assert not [(one.name, problem) for one in candidates if (problem := case.check(one.function).problem)]


def test_bert_has_only_the_operations_that_its_stored_tunings_name():
    work = Workload(64, 1, 256, 64, 0.1, torch.bfloat16)
    found = candidates_for(TRITON, work, 128, torch.device("cpu"))
    assert list(found) == ["attend", "project_add_norm", "expand", "cross_entropy"]


def test_for_fp8_every_candidate_in_the_layers_writes_its_own_copies():
    found = candidates_for(TRITON, WORK, 128, torch.device("cpu"), fp8=True)
    assert [name for name, own in found.items() if any(one.is_pytorch for one in own)] == ["cross_entropy"]


def test_local_and_global_layers_each_get_their_own_choice():
    chosen = {name: Candidate(name, lambda *_, name=name: name) for name in (LOCAL, "rotary_attend")}
    rotary_attend = with_candidates(TORCH, chosen).rotary_attend
    assert [rotary_attend(*[None] * 6, window) for window in (None, 0, 64)] == ["rotary_attend", LOCAL, LOCAL]
