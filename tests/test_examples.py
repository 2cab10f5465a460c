import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def _shoal_run(*arguments, cwd):
    command = [sys.executable, "-m", "shoal", "run", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_the_word_index_matches_a_serial_run(tmp_path):
    printed = _shoal_run(ROOT / "examples" / "word_index.py", cwd=tmp_path)
    assert printed.endswith("gave the same index\n")


def test_the_first_program_of_the_readme_prints_what_it_says(tmp_path):
    program = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    assert _shoal_run("-c", program, cwd=tmp_path).strip() == program.rpartition("# ")[2].strip()
