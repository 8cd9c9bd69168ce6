from d2_tracking.guards.hang_report import STOPPED, UNKNOWN, Snapshot, headline, is_hang, report

STACK = "\n".join(f'  File "library.py", line {line}, in function\n    call()' for line in range(30))


def in_backward(rank, **changes):
    fields = {"phase": "step", "waiting": "backward", "place": "train.py:9", "iteration": 26, "stack": STACK}
    return Snapshot(rank, stalled=300, **fields | changes)


def test_the_odd_rank_out_of_256_comes_first():
    ranks = [in_backward(rank) for rank in range(256)]
    ranks[77] = in_backward(77, waiting="barrier", place="my_hook.py:41", iteration=25, stack="its own")
    assert headline(ranks) == (
        "rank 77 has waited 300 s in barrier at my_hook.py:41, iteration 25; "
        "ranks 0-76, 78-255 are in backward at train.py:9, iteration 26"
    )
    assert report(ranks).count("Stack of") == 2


def test_the_report_stays_short_when_256_ranks_all_differ():
    ranks = [in_backward(rank, place=f"train.py:{rank}", stack=f"{STACK}{rank}") for rank in range(0, 256, 2)]
    ranks += [Snapshot(rank, silence=UNKNOWN) for rank in range(1, 256, 2)]
    assert headline(ranks).startswith("ranks 1, 3, 5, 7, 9, 11 and 122 more do not answer")
    assert len(headline(ranks)) < 400 and len(report(ranks).splitlines()) < 260


def test_a_rank_that_may_be_computing_metrics_with_the_gil_held_is_no_hang():
    waiting = in_backward(1, phase="evaluation", waiting="barrier")
    assert not is_hang([Snapshot(0, "evaluation", silence=UNKNOWN), waiting], 300)
    assert is_hang([Snapshot(0, "evaluation", silence=STOPPED), waiting], 300)
    assert is_hang([Snapshot(0, "step", silence=UNKNOWN), in_backward(1)], 300)
