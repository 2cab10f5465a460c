"""Tasks with a time limit use reserved room, but never so that the reservation is met later."""

from agent_rig import AgentRig, request


def test_only_tasks_whose_limit_ends_them_in_time_are_backfilled():
    rig = AgentRig({"CPU": 2})
    rig.ask(request({"CPU": 1}, time_limit_s=60.0))
    rig.advance()
    (holder,) = rig.leases
    rig.begin_task(holder)
    rig.ask(request({"CPU": 2}, priority=1))
    rig.advance(1)
    for limit_s in None, 70.0, 20.0:
        rig.ask(request({"CPU": 1}, time_limit_s=limit_s), count=9)
    rig.advance()
    began = []
    while len(rig.leases) == 2:
        _, short = rig.leases
        assert short.request.time_limit_s == 20
        began.append(rig.now)
        rig.begin_task(short)
        rig.advance(15)
        rig.finish(short)
        rig.advance()
    assert began == [1, 16, 31]
