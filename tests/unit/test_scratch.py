import subprocess
import sys

from orcalike.cluster.scratch import Scratch


def test_only_what_a_killed_process_has_left_goes_at_the_next_start(tmp_path):
    program = (
        "import os, sys; from orcalike.cluster.scratch import Scratch\n"
        "(scratch := Scratch(sys.argv[1])).new_folder('spill'); os.kill(os.getpid(), 9)"
    )
    (users := tmp_path / "orcalike-results").mkdir()
    with Scratch(str(tmp_path)) as living:
        subprocess.run([sys.executable, "-c", program, tmp_path], timeout=60)
        assert len(list(tmp_path.iterdir())) == 3
        with Scratch(str(tmp_path)) as new:
            assert set(tmp_path.iterdir()) == {users, living.path, new.path}
