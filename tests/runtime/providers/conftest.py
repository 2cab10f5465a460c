"""Fixtures for the tests of the providers."""

import os

import pytest


@pytest.fixture(autouse=True)
def _no_cluster_manager_but_our_own(monkeypatch, tmp_path):
    """No test may find a Kubernetes or a Slurm that the developer has."""
    monkeypatch.setenv("HOME", str(tmp_path))  # Where `shoal up` keeps a head's state.
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    (tmp_path / "no-slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no-slurm.conf"))
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_", "SHOAL_POD_", "SLURM_JOB")):
            monkeypatch.delenv(name)
