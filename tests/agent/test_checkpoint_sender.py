"""The checkpoint of step 0 waits a moment, and is what later shows that a spool was lost."""

import asyncio
from types import SimpleNamespace

import pytest

from emberfl_agent.daemon.work import checkpoint_sender
from emberfl_agent.storage.spool import WorkFolder


@pytest.mark.parametrize(("offered", "sent"), [((), [0]), ((2,), [2])])
def test_step_0_goes_unless_a_later_one_does_though_local_saves_push_it_out(
    tmp_path, monkeypatch, offered, sent
):
    monkeypatch.setattr(checkpoint_sender, "FIRST_CHECKPOINT_DELAY", 0.05)
    folder, arrived = WorkFolder(tmp_path), []

    class Sender(checkpoint_sender.CheckpointSender):
        async def _send(self, checkpoint, file):
            arrived.append(int(file.read()))

    async def train():
        sender = Sender(SimpleNamespace(), None, None)
        sender.offer(0, folder.save_checkpoint(0, [b"0"], exact=True))
        await asyncio.sleep(0)
        for step in (1, 2):
            path = folder.save_checkpoint(step, [b"%d" % step], exact=True)
            if step in offered:
                sender.offer(step, path)
        await sender.finish(60)

    asyncio.run(train())
    assert [saved.step for saved in folder.checkpoints()] == [2, 1]
    assert arrived == sent
