"""Looking up actors by name, also in Serve's namespace, whose names are remembered."""

import pytest

import shoal as ray


@ray.remote
class Named:
    pass


@pytest.mark.parametrize("namespace", ["mine", "serve"])
def test_a_name_follows_its_holder_through_a_death_and_a_new_runtime(start, namespace):
    def create_and_find():
        actor = Named.options(name="proxy", namespace=namespace).remote()
        ray.get(actor.__ray_ready__.remote())
        for _ in range(3):
            assert ray.get_actor("proxy", namespace) == actor
        return actor

    def assert_free():
        with pytest.raises(ValueError, match="Failed to look up actor"):
            ray.get_actor("proxy", namespace)

    start()
    ray.kill(create_and_find())
    assert_free()
    _kept_alive = create_and_find()
    ray.shutdown()
    start()
    assert_free()
