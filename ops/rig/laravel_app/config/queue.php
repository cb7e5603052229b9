<?php

return [
    'default' => 'hub',
    'connections' => [
        'hub' => ['driver' => 'hub', 'url' => env('QUEUE_CONSUMER_HUB_URL'), 'token' => env('QUEUE_CONSUMER_TOKEN')],
        'sync' => ['driver' => 'sync'],
    ],
];
