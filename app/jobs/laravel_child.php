<?php
// Starts an app's artisan with a payload that comes on stdin, where it has no size limit and is not
// shown by ps. It also watches the job, since the client's exit code is 0 for a job that was
// released or that failed itself, as for one that is done.

// Compiled code depends on PHP's build, extensions and settings, and opcache checks only the version.
// See laravel_cache.py.
(static function () {
    try {
        if (!$mode = get_cfg_var('towline.cache')) {
            return;
        }
        $file = get_cfg_var('opcache.file_cache').'/php';
        $settings = ini_get_all(null, false);
        unset($settings['opcache.file_cache'], $settings['opcache.file_update_protection']);
        $built = [@filectime(PHP_BINARY), @filectime($settings['extension_dir'])];
        $setup = md5(serialize([$built, get_loaded_extensions(), $settings]));
        // Without ini_set, a later job could not refuse the cache, so none is kept.
        if ($mode === 'fill' ? function_exists('ini_set') && @file_put_contents($file, $setup)
            : @file_get_contents($file) === $setup) {
            return;
        }
        @unlink($file);
    } catch (Error $disabledInPhpIni) {
    }
    function_exists('ini_set') && ini_set('opcache.enable', '0');
})();

(static function () {
    $run = json_decode(fgets(STDIN), true);
    $payload = stream_get_contents(STDIN);
    $arguments = ['artisan', 'queue-consumer:run', '--payload='.base64_encode($payload), '--queue='.$run['queue']];
    if ($run['last']) {
        $arguments[] = '--last-attempt';
    }
    $GLOBALS['argv'] = $_SERVER['argv'] = $arguments;
    $GLOBALS['argc'] = $_SERVER['argc'] = count($arguments);
    $_SERVER['PHP_SELF'] = $_SERVER['SCRIPT_NAME'] = $_SERVER['SCRIPT_FILENAME'] = 'artisan';

    $job = null;
    $hasThrown = false;
    $pid = getmypid();
    register_shutdown_function(static function () use (&$job, $run, $pid) {
        if ($job && getmypid() === $pid) {
            $state = $job->hasFailed() ? 'failed' : ($job->isReleased() ? 'released' : 'ran');
            file_put_contents('php://stderr', "{$run['mark']}$state\n");
        }
    });

    // Later versions have a class for timeouts, and roll back an open transaction only for that.
    $giveUp = static function ($class, $why) use (&$job) {
        $job->fail(method_exists($class = "Illuminate\Queue\\$class", 'forJob')
            ? $class::forJob($job)
            : new Illuminate\Queue\MaxAttemptsExceededException($job->resolveName()." $why"));
        exit(1);
    };
    $begin = static function ($event) use (&$job, $run, $payload, $giveUp) {
        if ($job || $event->job->getRawBody() !== $payload) {
            return; // One that the app runs in its own process.
        }
        $job = $event->job;
        if ($run['expired']) {
            $giveUp('MaxAttemptsExceededException', 'has been attempted too many times.');
        }
        if ($run['fail_on_timeout'] && function_exists('pcntl_async_signals')) {
            pcntl_async_signals(true);
            pcntl_signal(SIGTERM, static function () use ($run, $giveUp) {
                if (microtime(true) >= $run['timeout_at']) { // Otherwise a cancel.
                    $giveUp('TimeoutExceededException', 'has timed out.');
                }
                exit(143);
            }, false);
        }
    };
    $threw = static function ($event) use (&$job, &$hasThrown, $run) {
        $hasThrown = $hasThrown || $event->job === $job;
        if ($event->job === $job && !$run['last'] && $run['until'] && time() >= $run['until']) {
            $job->fail($event->exception);
        }
    };
    $failed = static function ($event) use (&$job, &$hasThrown) {
        if ($event->job === $job && !$hasThrown) { // Nothing else would print the reason.
            file_put_contents('php://stderr', get_class($event->exception).": {$event->exception->getMessage()}\n");
        }
    };

    // The app is first there to be listened to when it loads its queue's events. Composer puts its
    // autoloader before any other, so it goes first, where artisan would load it first too.
    $inFront = !is_file('vendor/autoload.php');
    if (!$inFront && preg_match('/^\s*(require|include).*/m', file_get_contents('artisan'), $first)
        && strpos($first[0], 'vendor/autoload.php')) {
        require getcwd().'/vendor/autoload.php';
        $inFront = true;
    }
    $beginning = 'Illuminate\Queue\Events\JobProcessing';
    if ($run['expired'] && (!$inFront || class_exists($beginning, false))) {
        exit(1); // It could not be kept from running.
    }
    spl_autoload_register(static function ($class) use ($beginning, $begin, $threw, $failed) {
        if ($class === $beginning) {
            $events = Illuminate\Container\Container::getInstance()->make('events');
            $events->listen($beginning, $begin);
            $events->listen('Illuminate\Queue\Events\JobExceptionOccurred', $threw);
            $events->listen('Illuminate\Queue\Events\JobFailed', $failed);
        }
    }, true, true);
})();

require getcwd().'/artisan';
