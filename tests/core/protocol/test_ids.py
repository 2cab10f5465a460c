"""Each id can be taken apart into what it was built from."""

import shoal
from shoal._core import ids

JOB = ids.JobId("0a0b0c0d")


def test_an_object_id_names_its_task_owner_and_job():
    owner = ids.new_process_id(JOB)
    object_id = ids.make_object_id(2**40 + 7, owner, 3)
    task_id = ids.task_of(object_id)
    assert task_id == ids.make_task_id(2**40 + 7, owner)
    assert ids.task_number_of(object_id) == ids.task_number_of(task_id) == 2**40 + 7
    assert ids.owner_of(object_id) == ids.owner_of(task_id) == owner
    assert ids.index_of(object_id) == 3
    assert ids.first_result_of(task_id) == ids.make_object_id(2**40 + 7, owner, 0)
    assert ids.job_of(task_id) == JOB


def test_ids_fit_rays_classes_and_name_their_job():
    actor_id = ids.new_actor_id(JOB)
    assert shoal.ActorID(actor_id).job_id.hex() == JOB
    assert ids.job_of_hex(ids.numbered_group_id(5, JOB)) == JOB
    assert shoal.TaskID(ids.creation_task_id(actor_id)).job_id().hex() == JOB
    assert shoal.TaskID(ids.driver_task_id(JOB)).job_id().hex() == JOB
    assert ids.job_of_hex(shoal.PlacementGroupID.from_hex(ids.new_group_id(JOB)).hex()) == JOB
    assert shoal.WorkerID.from_hex(ids.worker_id_of(ids.new_process_id(JOB).hex()))
