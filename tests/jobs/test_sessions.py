"""All sessions in each step of `train_sessions`."""

import torch

import raydata_loaders as rl
from jobs import train_sessions
from tests import inputs
from tests.streams import ids


def test_each_batch_has_every_session_and_a_trial_has_the_loss_that_it_has_alone(job, unlaunched, tmp_path):
    raw = inputs.recordings(tmp_path / "raw", [(40, 5, 3), (23, 6, 2), (9, 2, 4)])
    assert job(train_sessions, raw, "--batch-size=2", "--all-sessions") is None
    train, valid = (loader.with_options(engine="inline") for loader in unlaunched[0])
    alone = rl.session_loader(raw, batch_size=1, shuffle=False, engine="inline")
    model = train_sessions.Stitched([session.shape[1:] for session in alone.sessions])
    batches = list(train)
    assert all(batch["session"].tolist() == [0, 0, 1, 1, 2, 2] for batch in batches)
    assert set(ids(batches)).isdisjoint(ids(valid))
    expected = torch.cat([model(alone.batch(sample))["loss"] for sample in batches[0]["id"].tolist()])
    assert torch.allclose(model(batches[0])["loss"], expected, atol=1e-6)
