"""What a later head can know of the output of a head's own node."""

from test_job_queue import Lab

from shoal._core.protocol.messages import NodeLogs
from shoal._formats.control_records import DurableRecords


def complete_until(lab):
    saved = DurableRecords(dict(lab.cluster.disk)).restore("log node", NodeLogs)
    return saved[lab.cluster.head.node_key].complete_until


def test_a_quiet_head_is_known_to_have_printed_nothing_until_its_last_heartbeats():
    lab = Lab({"CPU": 1})
    lab.cluster.settings.is_durable = True
    lab.restart_control()
    lab.world.run_for(100)
    before = complete_until(lab)
    lab.world.run_for(100)
    assert complete_until(lab) > before + 80
    lab.cluster.head.is_frozen = True
    lab.world.run_for(1)
    at_freeze = complete_until(lab)
    lab.world.run_for(100)
    assert complete_until(lab) == at_freeze
