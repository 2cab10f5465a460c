"""`shoal account`, `shoal usage` and `shoal node cordon`, with the programs that they govern."""

import json

from cluster_tools import Machine

PROGRAM = """
import time

def reason_of(ref, wanted):
    while (found := ray.explain(ref)).reason != wanted:
        time.sleep(0.02)
    return found.text

ray.init("auto", account="lab")
sleep = ray.remote(lambda seconds: time.sleep(seconds))
"""


def test_an_account_and_a_cordon_govern_a_program_and_outlive_the_head(tmp_path):
    flags = ("--num-cpus=3", f"--state-dir={tmp_path / 'state'}", "--node-name=boss")
    with Machine(tmp_path / "m", LOGNAME="ada") as machine:
        machine.start_head(*flags)
        machine.shoal("account", "set", "lab", "--weight=3", "--quota=CPU=1")
        assert "greater than 0" in machine.refusal("account", "set", "lab", "--weight=0")
        said = machine.python(
            PROGRAM + "holder = ray.remote(num_cpus=1)(type('Holder', (), {})).remote()\n"
            "ray.get(holder.__ray_ready__.remote())\n"
            "print(reason_of(sleep.remote(0), 'quota'))"
        )
        assert "Its account 'lab' has a quota of 1 CPU, and is using 1 CPU." in said
        (used,) = json.loads(machine.shoal("usage", "--json", "--since=1h"))["usage"]
        assert (used["account"], used["user"]) == ("lab", "ada") and used["cpu_hours"] > 0
        machine.shoal("node", "cordon", "boss")
        assert "Cordoned" in machine.shoal("list", "nodes")
        machine.shoal("stop")

        machine.start_head(*flags)
        (account,) = json.loads(machine.shoal("account", "list", "--json"))
        assert (account["weight"], account["quota"]) == (3, {"CPU": 1})
        assert json.loads(machine.shoal("usage", "--json"))["usage"] == [used]
        said = machine.python(PROGRAM + "print(reason_of(sleep.remote(0), 'cordoned'))")
        assert "shoal node uncordon" in said
