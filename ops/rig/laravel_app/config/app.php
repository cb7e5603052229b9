<?php

return [
    'env' => 'review',
    'key' => str_repeat('k', 32),
    'cipher' => 'AES-256-CBC',
    'greeting' => env('GREETING'),
    'providers' => [
        Illuminate\Bus\BusServiceProvider::class,
        Illuminate\Cache\CacheServiceProvider::class,
        Illuminate\Encryption\EncryptionServiceProvider::class,
        Illuminate\Filesystem\FilesystemServiceProvider::class,
        Illuminate\Queue\QueueServiceProvider::class,
        App\HubProvider::class,
    ],
];
