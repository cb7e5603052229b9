<?php
// Installed as vendor/autoload.php. It loads Debian's packages, from the front of the line as
// Composer does.

$before = spl_autoload_functions() ?: [];
require_once 'Illuminate/autoload.php';
require_once 'GuzzleHttp/autoload.php';
foreach (spl_autoload_functions() as $loader) {
    if (!in_array($loader, $before, true)) {
        spl_autoload_unregister($loader);
        spl_autoload_register($loader, true, true);
    }
}
require_once __DIR__.'/../app/client.php';
require_once __DIR__.'/../app/jobs.php';
