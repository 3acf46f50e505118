"""The tutorial's manifest, before a real API server that has KubeRay's definition of a RayJob."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from pages import ROOT

TUTORIAL = ROOT / "tutorials" / "kubernetes"


def test_the_manifest_runs_what_the_image_holds():
    job = yaml.safe_load((TUTORIAL / "rayjob.yaml").read_text())["spec"]
    dockerfile = (TUTORIAL / "Dockerfile").read_text()
    copied = [line.split()[1:-1] for line in dockerfile.splitlines() if line.startswith("COPY")]
    assert all((ROOT / name).exists() for names in copied for name in names)
    folder = re.search(r"WORKDIR (\S+)", dockerfile)[1]
    assert job["entrypoint"] == f"python {folder}/{Path(copied[-1][0]).name}"
    assert f"ray=={job['rayClusterSpec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_an_api_server_accepts_it_and_refuses_a_misspelt_field(run_program, namespaces):
    path = os.pathsep.join([f"{sys.prefix}/kubernetes/bin", os.environ["PATH"]])
    if not all(shutil.which(name, path=path) for name in ("etcd", "kube-apiserver")):
        pytest.skip("run `make kubernetes` for an API server")
    default = ROOT.parent / "shared" / "data" / "rayjob_crd.yaml.gz"
    if not (definition := Path(os.environ.get("RAYJOB_CRD", default))).is_file():
        pytest.skip("set RAYJOB_CRD to KubeRay's ray.io_rayjobs.yaml, which this project lacks")
    run_program(
        """
        import os, subprocess, fsspec, requests
        from tenacity import retry, stop_after_delay, wait_fixed

        subprocess.check_call("ip link set lo up; openssl genrsa -out key.pem 2048", shell=True)
        open("tokens.csv", "w").write("secret,tester,1,system:masters")
        command = '''kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates
            --bind-address=127.0.0.1 --advertise-address=10.0.0.1 --token-auth-file=tokens.csv
            --service-account-key-file=key.pem --service-account-signing-key-file=key.pem
            --service-account-issuer=test --service-cluster-ip-range=10.1.0.0/24'''
        for words in (["etcd"], command.split()):  # they end with the namespace
            subprocess.Popen(words, stderr=open(f"{words[0]}.log", "w"))

        @retry(stop=stop_after_delay(90), wait=wait_fixed(1), reraise=True)
        def create(kind, text):
            reply = requests.post(
                f"https://127.0.0.1:6443/apis/{kind}?fieldValidation=Strict",
                data=text,
                headers={"Authorization": "Bearer secret", "Content-Type": "application/yaml"},
                verify="certificates/apiserver.crt",
                timeout=30,
            )
            assert reply.status_code in (201, 400, 422), reply.text  # the others mean "not yet"
            return reply

        with fsspec.open(os.environ["DEFINITION"], compression="infer") as file:
            reply = create("apiextensions.k8s.io/v1/customresourcedefinitions", file.read())
        assert reply.ok, reply.text
        jobs, manifest = "ray.io/v1/namespaces/default/rayjobs", open(os.environ["MANIFEST"]).read()
        reply = create(jobs, manifest.replace("mountPath", "mountpath"))
        assert not reply.ok and "unknown field" in reply.text, reply.text
        reply = create(jobs, manifest)
        assert reply.ok, reply.text
        """,
        wrapper=namespaces,
        PATH=path,
        DEFINITION=str(definition),
        MANIFEST=str(TUTORIAL / "rayjob.yaml"),
    )
