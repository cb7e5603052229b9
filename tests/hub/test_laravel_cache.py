"""Compiled PHP is kept between an app's jobs, and no deploy leaves a job with old code."""

import asyncio
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from hub_support import ended, needs_laravel
from rig.laravel import LaravelApp, hub_settings
from support import until

from app.jobs import laravel_cache
from app.jobs.laravel_job import _CHILD

pytestmark = needs_laravel
SETTLE_S, EPOCH = 0.05, 1_000_000_000
ARTISAN = """<?php
$version = require 'lib/version.php';
if (is_file('pause')) {
    rename('pause', 'paused');
    for ($turn = 0; $turn < 2000 && file_exists('paused'); $turn++) usleep(5000);
}
echo $version, is_file('late.php') ? require 'late.php' : '';
"""
# With no more than opcache's own checks, each of these leaves the old code running.
DEPLOYS = {
    "cp -p": "cp -p ../new/lib/version.php lib/",
    "written in place": f"cat ../new/lib/version.php > lib/version.php; touch -d @{EPOCH} lib/*",
    "renamed into place, as by rsync -t": "mv ../new/lib/version.php lib/",
    "tar": "tar -cC ../new lib | tar -x",
    "a folder swapped, as by composer": "mv lib old; mv ../new/lib lib",
    "the app swapped": "cd ..; mv app old; mv new app",
    "another app at its path": "cd ..; rm -r app; cp -a new app",
}


@pytest.fixture(autouse=True)
def caches(monkeypatch):
    monkeypatch.setattr(laravel_cache, "SETTLE_S", SETTLE_S)
    monkeypatch.setattr(laravel_cache, "FEW_RUNS", 0)
    monkeypatch.setattr(laravel_cache, "CACHES", laravel_cache.Caches())


class Site:
    """The smallest of apps. All its files have one mtime, as under SOURCE_DATE_EPOCH."""

    def __init__(self, path, version="v1"):
        self.path, self.env, self.php = path, {}, ["php"]
        self.home = path.parent / """a "state" ${dir}; it's \\ odd"""
        self.home.mkdir(parents=True, exist_ok=True)
        self.write("artisan", ARTISAN)
        self.write("lib/version.php", f"<?php return '{version}';")

    def write(self, name, text):
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        os.utime(file, (EPOCH, EPOCH))

    def entries(self, name="version.php"):
        return list(self.home.glob(f"opcache-*/*{self.path}/**/{name}.bin"))

    async def shell(self, script):
        shell = await asyncio.create_subprocess_exec("sh", "-ec", script, cwd=self.path)
        assert await shell.wait() == 0

    async def run(self):
        pipe, run = asyncio.subprocess.PIPE, {"queue": "q", "last": True, "expired": False}
        with tempfile.TemporaryDirectory(dir=self.home) as scratch:
            cached = laravel_cache.CACHES.flags(str(self.path), "php", lambda: Path(scratch))
            async with cached as flags:
                php = await asyncio.create_subprocess_exec(
                    *(*self.php, *flags, _CHILD),
                    stdin=pipe,
                    stdout=pipe,
                    stderr=pipe,
                    cwd=self.path,
                    env=os.environ | self.env,
                )
                out, err = await php.communicate(json.dumps(run).encode() + b"\n")
        await asyncio.gather(
            *filter(None, (a.sealing for a in laravel_cache.CACHES._apps.values()))
        )
        assert (php.returncode, err) == (0, b"")
        return out.decode()

    async def warm(self):
        for _ in range(20):
            await asyncio.sleep(2 * SETTLE_S)
            output = await self.run()
            if self.entries():
                return output
            for app in laravel_cache.CACHES._apps.values():
                app.fill_after_runs = 0  # Another test was making a folder above this one.
        raise AssertionError("nothing was cached")

    async def paused_run(self):
        await asyncio.sleep(2 * SETTLE_S)
        (self.path / "pause").touch()
        running = asyncio.create_task(self.run())
        await until((self.path / "paused").exists)
        return running


@pytest.fixture
def site(tmp_path):
    Site(tmp_path / "new", "v2")
    return Site(tmp_path / "app")


@pytest.mark.parametrize("deploy", DEPLOYS)
async def test_opcache_alone_misses_the_deploy_and_we_do_not(site, deploy, monkeypatch):
    assert await site.warm() == "v1"
    await site.shell(DEPLOYS[deploy])
    with monkeypatch.context() as unchecked:
        unchecked.setattr(laravel_cache._Cache, "is_current", lambda _: True)
        unchecked.setattr(laravel_cache.Caches, "_folder_to_fill", lambda *_: None)
        assert await site.run() == "v1"
    assert await site.run() == "v2"
    await until(lambda: not site.entries())
    assert (await site.warm(), await site.run()) == ("v2", "v2")


@pytest.mark.parametrize("deploy", DEPLOYS)
async def test_a_deploy_while_the_cache_is_being_filled(site, deploy):
    filling = await site.paused_run()
    await site.shell(DEPLOYS[deploy])
    await asyncio.sleep(2 * SETTLE_S)
    for paused in site.path.parent.glob("*/paused"):
        paused.unlink()
    assert await filling == "v1"
    assert not site.entries() and await site.run() == "v2"


async def test_a_link_is_swapped_and_swapped_back(site):
    await site.shell("mv lib first; ln -s first lib")
    await site.warm()
    for target, version in (("../new/lib", "v2"), ("first", "v1")):
        await site.shell(f"ln -sfn {target} lib")
        assert await site.run() == version


async def test_writes_in_one_second_and_a_file_that_is_new_to_the_cache(site, monkeypatch):
    monkeypatch.setattr(laravel_cache, "FEW_RUNS", 100)
    await site.warm()
    for late in "ab":
        site.write("late.php", f"<?php return '{late}';")
        assert await site.run() == f"v1{late}" and not site.entries("late.php")
    for version in ("v3", "v4", "v5"):
        site.write("lib/version.php", f"<?php return '{version}';")
        assert await site.run() == f"{version}b"


async def test_a_cache_outlasts_a_deploy_only_for_the_job_that_is_on_it(site, monkeypatch):
    monkeypatch.setattr(laravel_cache, "FEW_RUNS", 100)
    await site.warm()
    running = await site.paused_run()
    await site.shell(DEPLOYS["cp -p"])
    assert await site.run() == "v2" and site.entries()
    (site.path / "paused").unlink()
    assert await running == "v1"
    await until(lambda: not list(site.home.iterdir()))


async def test_a_change_to_phps_settings_is_a_deploy_too(site):
    site.write("lib/version.php", "<?php return function_exists('link') ? 'has' : 'lacks';")
    assert await site.warm() == "has"
    site.php += ["-ddisable_functions=link"]
    assert [await site.run(), await site.warm(), await site.run()] == ["lacks"] * 3


@pytest.mark.parametrize(
    "flag",
    [
        "disable_functions=ini_get_all",
        "disable_functions=ini_set",
        "disable_functions=ini_get_all,ini_set",
        "open_basedir={app}:{ours}",
    ],
)
async def test_a_php_that_cannot_describe_itself_gets_no_cache(site, flag):
    site.php += ["-d" + flag.format(app=site.path, ours=Path(_CHILD).parent)]
    await asyncio.sleep(2 * SETTLE_S)
    assert await site.run() == "v1" and not list(site.home.iterdir())


async def test_a_php_without_opcache_and_a_cache_that_was_removed(site):
    await site.warm()
    shutil.rmtree(site.home)
    site.home.mkdir()
    assert await site.run() == "v1"
    site.php += ["-n"]
    for _ in range(3):
        await asyncio.sleep(2 * SETTLE_S)
        assert await site.run() == "v1" and not site.entries()


@pytest.mark.parametrize("disk_is_exact", [True, False])
async def test_the_users_own_opcache_is_not_used(site, tmp_path, monkeypatch, disk_is_exact):
    if not disk_is_exact:
        monkeypatch.setattr(laravel_cache, "_EXACT_DISKS", set())
    (theirs := tmp_path / "theirs").mkdir()
    site.write("preload.php", "<?php echo 'preloaded';")
    site.write(
        "ini/opcache.ini",
        f"[opcache]\nopcache.enable_cli=1\nopcache.file_cache={theirs}\n"
        f"opcache.validate_timestamps=0\nopcache.preload={site.path}/preload.php\n",
    )
    site.env = {"PHP_INI_SCAN_DIR": f":{site.path}/ini"}
    assert await (site.warm() if disk_is_exact else site.run()) == "v1"
    await site.shell(DEPLOYS["tar"])
    assert await site.run() == "v2" and not list(theirs.iterdir())


async def test_caches_are_apart_bounded_and_dropped_when_idle(site, tmp_path, monkeypatch):
    other, third = Site(tmp_path / "other", "o"), Site(tmp_path / "third", "t")
    assert (await site.warm(), await other.warm()) == ("v1", "o")
    assert len(list(site.home.iterdir())) == 2

    monkeypatch.setattr(laravel_cache, "MAX_BYTES", laravel_cache.MAX_APP_BYTES)
    assert await third.run() == "t" and len(list(site.home.iterdir())) == 2

    monkeypatch.setattr(laravel_cache, "IDLE_S", 0)
    monkeypatch.setattr(laravel_cache, "MAX_APP_BYTES", 10)
    assert await third.run() == "t" and not third.entries()
    await until(lambda: len(list(site.home.iterdir())) == 1)


async def test_a_real_apps_code_and_cached_config_are_deployed(both, tmp_path, state_dir):
    async def run():
        await asyncio.sleep(2 * SETTLE_S)
        await app.dispatch({})
        assert (await ended(client)).status == "done"
        return app.journal()[-1]

    def deploy(name, old="", new=""):
        (file := app.path / name).write_text(file.read_text().replace(old, new))
        os.utime(file, (EPOCH, EPOCH))

    (tmp_path / "root").mkdir()
    async with both(**hub_settings(tmp_path / "root")) as client:
        app = LaravelApp(tmp_path / "root/app-1", client.url)
        await app.artisan("config:cache")
        deploy(config := "bootstrap/cache/config.php")
        deploy("app/jobs.php")
        await run()
        await run()
        await until(lambda: len(list(state_dir.glob("workers/*/scratch/opcache-*"))) == 1)
        (cache,) = state_dir.glob("workers/*/scratch/opcache-*")
        assert len(list(cache.rglob("*.bin"))) > 200 and list(cache.rglob("config.php.bin"))
        assert stat.S_IMODE(cache.parent.stat().st_mode) == 0o700
        deploy(config, "from-app-1", "from-app-2")
        assert (await run())["greeting"] == "from-app-2"
        await run()
        deploy("app/jobs.php", "'folder' =>", "'FOLDER' =>")
        assert "FOLDER" in await run()
    assert not list(state_dir.rglob("opcache*"))
