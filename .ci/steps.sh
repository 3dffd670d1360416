# What .ci/run and .ci/full share. Each function named step_NAME is a step that .ci/full can run alone.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
work=$(mktemp -d)
envs=${CI_ENVS:-$work} # Name a folder to keep the environments for the next run.
stack=$envs/stack
export OMP_NUM_THREADS=1 PIP_DISABLE_PIP_VERSION_CHECK=1

finish() {
    local status=$?
    wait
    [ ! -f "$work/background.log" ] || cat "$work/background.log"
    rm -rf "$work"
    exit "$status"
}
trap finish EXIT

heading() { printf '\n== %s (at %d:%02d)\n' "$*" $((SECONDS / 60)) $((SECONDS % 60)); }
pip_install() { "$1/bin/python" -m pip install -q "${@:2}"; }
site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
readme_command() { grep -m1 "^python3 -m venv .*$1" README.md; }
cores=$(env -u OMP_NUM_THREADS nproc) # nproc obeys that variable.
run_tests() { "$1/bin/python" -m pytest -q -n "$cores" --dist worksteal "${@:2}"; }

# Hundreds of tests start a process, and where PYTHONDONTWRITEBYTECODE is set each would compile the source again.
compile_source() { "$1" -m compileall -q schema verify manifest; }

# Installs into the environment $1 with uv, which the stack holds, and compiles what it installs on all cores.
uv_install() { "$stack/bin/uv" pip install -q --python "$1/bin/python" --compile-bytecode "${@:2}"; }

need_stack() {
    [ ! -f "$work/has-stack" ] || return 0
    heading "Installing the training stack"
    python3 -m venv "$stack"
    # pip's own configuration may offer a CPU build of torch, where uv would fetch several GB of CUDA.
    pip_install "$stack" --no-deps -c constraints.txt torch uv
    uv_install "$stack" -c constraints.txt -e '.[train,test,interop,lint]'
    compile_source "$stack/bin/python"
    touch "$work/has-stack"
}

# Makes the environment $1, which has the packages in the other arguments and, beneath them, the stack's.
over_stack() {
    need_stack
    python3 -m venv "$1"
    site_packages "$stack" >"$(site_packages "$1")/stack.pth"
    pip_install "$1" "${@:2}" # uv does not see what is beneath, and would install another torch.
}

# Some tests drive these programs, and are skipped without them.
need_programs() {
    if ! { command -v chromium && command -v openssl; } >/dev/null && [ "$(id -u)" = 0 ]; then
        apt-get update -qq && apt-get install -y -qq chromium openssl >/dev/null
    fi
}

step_lint() {
    need_stack
    heading "ruff, mypy and the import contracts"
    "$stack/bin/ruff" format --check .
    "$stack/bin/ruff" check .
    "$stack/bin/mypy"
    "$stack/bin/lint-imports"
}

step_readme() {
    local verify_command test_command
    verify_command=$(readme_command 'manifest verify')
    test_command=$(readme_command pytest)
    heading "The README's commands, with no torch"
    need_programs
    compile_source python3
    bash -c "$verify_command"
    CHECK_LEDGER="$work/ledger" LIST_PASSED="$work/passed" bash -c "$test_command"
}

step_tests() {
    need_programs
    need_stack
    heading "With the training stack, every test that has not passed yet"
    touch "$work/passed"
    CHECK_LEDGER="$work/ledger" DESELECT_PASSED="$work/passed" run_tests "$stack" -m "not slow" --durations=10
}

# The README's commands use one core, so the stack is installed and the code linted beside them.
step_main() {
    step_readme >"$work/background.log" 2>&1 &
    local readme=$!
    step_lint
    wait "$readme"
    cat "$work/background.log"
    rm "$work/background.log"
    step_tests
}
