# shellcheck shell=sh
# Sourced from the repository's root by the scripts that need an environment:
#
#     . ops/setup.sh; setup_venv; need_programs wrk
#
# Afterwards PATH has .venv's commands, uv, and the programs asked for.

# Debian keeps pgbouncer in /usr/sbin, which is on root's PATH alone.
PATH="$PWD/.venv/bin:$PWD/.tools/bin:$PATH:/usr/sbin"
export PATH UV_PROJECT_ENVIRONMENT="$PWD/.venv" UV_PYTHON_DOWNLOADS=never
unset VIRTUAL_ENV

# Where each program comes from, and the service that its Debian package starts ("-" for none).
PROGRAMS='
program    debian               conda-forge   service
caddy      caddy                -             caddy
chromium   chromium             -             -
curl       curl                 curl          -
docker-compose -                docker-compose -
faketime   faketime             -             -
ffmpeg     ffmpeg               ffmpeg        -
flite      flite                -             -
jq         jq                   jq            -
localc     libreoffice-calc     -             -
loimpress  libreoffice-impress  -             -
lowriter   libreoffice-writer   -             -
minio      -                    minio-server  -
nginx      nginx-light          -             nginx
pdftotext  poppler-utils        poppler       -
pgbouncer  pgbouncer            -             pgbouncer
php        php-cli              php           -
promtool   prometheus           -             prometheus
rclone     rclone               rclone        -
systemd-analyze systemd         -             -
tesseract  tesseract-ocr        tesseract     -
wrk        wrk                  wrk           -
'

# Brings .venv in line with uv.lock. Arguments go to `uv sync`.
setup_venv() {
    # The pinned version if it is there: the transcribe extra has no build for a later one.
    python=$(find_python ==) || python=$(find_python '>=') || {
        echo "Towline needs Python $(cat .python-version) or later, and PATH has none." >&2
        exit 1
    }
    # Run, not looked up: a version manager's shim may be there with no uv behind it.
    uv --version >/dev/null 2>&1 || { "$python" ops/install_uv.py && hash -r; } || exit
    # --inexact, so that a script that needs less does not remove what another installed.
    uv sync --frozen --inexact --extra postgres --python "$python" "$@" || exit
}

# Compares each with .python-version. .venv comes first on PATH, so one that fits keeps its Python.
find_python() (
    fits="sys.version_info[:2] $1 ($(tr . , <.python-version))"
    IFS=:
    for folder in $PATH; do
        for python in "$folder"/python3 "$folder"/python3.[1-9][0-9] "$folder"/python; do
            "$python" -c "import sys; assert $fits; print(sys.executable)" 2>/dev/null && exit
        done
    done
    exit 1
)

# Installs those of the named programs that are missing. Call setup_venv first.
need_programs() {
    for program; do
        command -v "$program" >/dev/null && continue
        read -r _ debian conda service <<ROW
$(echo "$PROGRAMS" | grep "^$program ")
ROW
        [ -n "$debian" ] || { echo "$program is not in PROGRAMS, in ops/setup.sh" >&2; exit 1; }
        echo "Installing $program" >&2
        install_with_apt "$debian" "$service" || install_with_rattler "$conda" "$program" ||
            echo "Could not install $program (Debian's $debian). Going on without it." >&2
    done
}

# For what has no program to look for: fonts and language data. Only Debian's can be installed.
need_packages() {
    for package; do
        dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            install_with_apt "$package" - || echo "Could not install $package." >&2
    done
}

install_with_apt() {
    [ "$1" != - ] && command -v apt-get >/dev/null && as_root true 2>/dev/null || return
    # One broken source fails the update, and need not fail the install.
    [ -n "${apt_updated-}" ] || as_root apt-get -qq update || true
    apt_updated=yes
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=60 \
        install --no-install-recommends --no-remove "$1" >/dev/null || return
    # Tests start their own copy, so the system's should run neither now nor after a reboot.
    if [ -f "/etc/init.d/$2" ]; then
        as_root invoke-rc.d --quiet "$2" stop
        as_root update-rc.d "$2" disable
    elif [ "$2" != - ]; then # It has only a systemd unit, and systemd may not be running.
        as_root systemctl disable --now "$2" 2>/dev/null || true
    fi
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi </dev/null
}

# Links the one program, so that the package's dependencies hide nothing on PATH.
install_with_rattler() {
    [ "$1" != - ] || return
    python - "$1" <<'PYTHON' || return
import pathlib, sys
from app.errors import StartupError
from app.queue.postgres_binaries import install_from_conda_forge
try:
    install_from_conda_forge(sys.argv[1], pathlib.Path.cwd() / ".tools/conda" / sys.argv[1])
except StartupError as error:
    sys.exit(str(error))
PYTHON
    mkdir -p .tools/bin && ln -sf "../conda/$1/bin/$2" ".tools/bin/$2"
}
