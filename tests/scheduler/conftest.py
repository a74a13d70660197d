import pytest

from tests.scheduler.scene import Scene


@pytest.fixture
async def make(tmp_path):
    scenes = []
    yield lambda **settings: scenes.append(Scene(tmp_path, **settings)) or scenes[-1]
    for scene in scenes:
        for worker in list(scene.fleet.workers.values()):
            scene.fleet.remove(worker)
        scene.file.close()
