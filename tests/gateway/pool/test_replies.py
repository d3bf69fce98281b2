"""Which finished replies a worker hears of."""

from protocol.tokens import unpack
from tests.gateway.pool.scripted import ScriptedPool

LEARNS = {"learns_replies": True, "vocabulary": "first"}


def heard(rig, **info):
    """By a worker that starts anew, with its first task."""
    [worker] = rig.workers
    worker.die(expected=True)
    worker.learnt.clear()
    worker.join(**LEARNS | info)
    rig.submit(n_predict=1)
    rig.finish()
    return [(reply.owner, reply.salt, unpack(reply.tokens)) for reply in worker.learnt]


def test_replies_keep_their_key_and_salt_through_a_reload_and_go_with_their_vocabulary():
    rig = ScriptedPool(1, **LEARNS)
    rig.submit(range(100), n_predict=4, owner="ann", salt="s")
    rig.submit([7], n_predict=5, owner="bob")
    rig.finish()
    both = [("ann", "s", [*range(68, 100), *range(4)]), ("bob", "", [7, *range(5)])]
    assert heard(rig) == heard(rig, fingerprint="tuned") == both
    assert heard(rig, fingerprint="another", vocabulary="second") == []


def test_only_the_latest_are_kept_and_none_that_was_left_unfinished():
    rig = ScriptedPool(1, **LEARNS)
    for n in range(1000):
        request = rig.submit([n], n_predict=4)
        rig.finish()
        rig.leave(request)
    request = rig.submit([5000], n_predict=99)
    for _ in range(9):
        rig.workers[0].step()
    rig.leave(request)
    rig.finish()
    prompts = [tokens[0] for _, _, tokens in heard(rig)]
    assert prompts == [*range(1000)][-len(prompts) :]
    assert 0 < len(prompts) < 500
