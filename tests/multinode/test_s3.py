"""Against a real S3 server, SeaweedFS, which `make test-cluster` installs where it can."""

import sys
from pathlib import Path

import pytest

WEED = Path(sys.prefix, "seaweedfs", "bin", "weed")

TRAINING = """
    import os, signal, sys, threading, time
    import orcalike
    from orcalike.io import storage
    from support import *

    def train(model_dir, **options):
        est = estimator(with_dropout, 0, model_dir=model_dir)
        return est, est.fit(classified_rows(60), 6, 10, verbose=0, **options)

    def die_after_two_checkpoints(folder):
        while sum(name.endswith(".npz") for name in storage.names_in(folder)) < 2:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        threading.Thread(target=die_after_two_checkpoints, args=sys.argv[1:]).start()
        slowly = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: time.sleep(1))
        train(sys.argv[1], callbacks=[slowly])
"""


@pytest.mark.timeout(600)
def test_a_killed_driver_resumes_and_saves_through_an_outage(run_program, namespaces, tmp_path):
    if not WEED.exists():
        pytest.skip("SeaweedFS is not installed; `make test-cluster` does that with micromamba")
    (tmp_path / "training.py").write_text("if True:" + TRAINING)
    run_program(
        """
        import subprocess
        from training import *

        def start_server():
            options = "-ip=127.0.0.1 -dir=store -s3 -master.volumeSizeLimitMB=16 -volume.max=50"
            command = [os.environ["WEED"], "server", *options.split()]
            return subprocess.Popen(command, stderr=subprocess.DEVNULL)

        os.mkdir("store")
        server = start_server()
        storage.write_bytes("s3://bucket/rows/0.csv?allow_bucket_creation=1", b"a\\n1\\n")
        table = orcalike.datasets.TabularDataset.from_delimited_files("s3://bucket/rows/*.csv")
        assert table.to_ray().take_all() == [{"a": 1}]

        killed = subprocess.run([sys.executable, "training.py", "s3://bucket/run"], timeout=200)
        assert killed.returncode == -signal.SIGKILL
        calm, expected = train(None)
        epochs_run = keras.callbacks.CSVLogger("s3://bucket/log.csv")
        est, history = train("s3://bucket/run", resume=True, callbacks=[epochs_run])
        assert_same_weights(est, calm, 0)
        assert_same_logs(history, expected)
        assert 2 <= len(storage.read_bytes("s3://bucket/log.csv").splitlines()) <= 5

        server.kill()
        threading.Timer(3, start_server).start()
        est.save("s3://bucket/model.keras")
        assert_same_weights(orcalike.Estimator.load("s3://bucket/model.keras"), calm, 0)
        """,
        timeout=550,
        wrapper=[*namespaces, "sh", "-ec", 'ip link set lo up; "$@"', "sh"],
        WEED=str(WEED),
        AWS_ENDPOINT_URL="http://127.0.0.1:8333",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
