"""The Helm chart, rendered by the real helm."""

import json
import subprocess

import yaml

from tests.real import programs

HELM = "kubernetes-helm ==4.2.0"
CHART = programs.CHECKOUT / "deploy/helm/gpulb"
EXAMPLE = yaml.safe_load((CHART / "example.yaml").read_text())


def helm(*arguments, values):
    command = [programs.conda(HELM) / "helm", *arguments, "--namespace=ml", "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise programs.ProgramError(done.stderr)
    return done.stdout


def render(values):
    """The objects, by kind and name, and for a Role also its namespace."""
    objects = filter(None, yaml.safe_load_all(helm("template", "gpulb", CHART, values=values)))
    return {_key(each["kind"], each["metadata"]): each for each in objects}


def _key(kind, metadata):
    return kind, metadata["namespace" if kind.startswith("Role") else "name"]
