<?php
// A stand-in for the client package: it posts, and runs, as that does.

namespace App;

use Illuminate\Console\Command;
use Illuminate\Queue\Events;

class HubQueue extends \Illuminate\Queue\Queue implements \Illuminate\Contracts\Queue\Queue
{
    public function size($queue = null)
    {
        return 0;
    }

    public function pop($queue = null)
    {
    }

    public function push($job, $data = '', $queue = null)
    {
        return $this->later(0, $job, $data, $queue);
    }

    public function later($delay, $job, $data = '', $queue = null)
    {
        return $this->pushRaw($this->createPayload($job, $queue, $data), $queue, ['delay' => $this->secondsUntil($delay)]);
    }

    public function pushRaw($payload, $queue = null, array $options = [])
    {
        $hub = config('queue.connections.hub');
        $body = ['slug' => basename(base_path()), 'path' => base_path(), 'queue' => $queue ?: 'default',
            'delay' => $options['delay'] ?? 0, 'payload' => $payload];
        $send = fn () => (new \GuzzleHttp\Client)->post("{$hub['url']}/api/jobs", [
            'json' => $body, 'timeout' => 5, 'proxy' => '', 'headers' => ['X-Laravel-Queue-Token' => $hub['token']]]);
        $answer = retry(3, $send, 100, fn ($error) => $error instanceof \GuzzleHttp\Exception\ConnectException);

        return json_decode($answer->getBody())->id;
    }
}

class HubConnector implements \Illuminate\Queue\Connectors\ConnectorInterface
{
    public function connect(array $config)
    {
        return new HubQueue;
    }
}

class HubProvider extends \Illuminate\Support\ServiceProvider
{
    public function boot()
    {
        app('queue')->addConnector('hub', fn () => new HubConnector);
        if (file_exists(base_path('job-at-boot'))) {
            app('queue')->connection('sync')->push(Errand::of(['label' => 'boot']));
        }
    }
}

class HubJob extends \Illuminate\Queue\Jobs\SyncJob
{
    public $wait = 0;

    public function release($delay = 0)
    {
        parent::release($this->wait = $delay);
    }

    public function getQueue()
    {
        return $this->queue;
    }
}

class Run extends Command
{
    public function __construct()
    {
        $queue = file_exists(base_path('outdated')) ? '' : '{--queue=default}';
        $this->signature = "queue-consumer:run {--payload=} $queue {--last-attempt}";
        parent::__construct();
    }

    public function handle()
    {
        $job = new HubJob(app(), base64_decode($this->option('payload')), 'hub', $this->option('queue'));
        event(new Events\JobProcessing('hub', $job));
        try {
            $job->fire();
        } catch (\Throwable $error) {
            event(new Events\JobExceptionOccurred('hub', $job, $error));
            if ($this->option('last-attempt')) {
                $job->fail($error);
            }
            throw $error;
        }
        if ($job->isReleased()) {
            app('queue')->connection('hub')->pushRaw($job->getRawBody(), $job->getQueue(), ['delay' => $job->wait]);
        }
        event(new Events\JobProcessed('hub', $job));
    }
}

class Dispatch extends Command
{
    protected $signature = 'dispatch';

    // Stdin has a list of jobs, each as the properties of an Errand.
    public function handle()
    {
        foreach (json_decode(stream_get_contents(STDIN), true) as $properties) {
            $this->line(app(\Illuminate\Contracts\Bus\Dispatcher::class)->dispatch(Errand::of($properties)));
        }
    }
}

class CacheConfig extends Command
{
    protected $signature = 'config:cache';

    public function handle()
    {
        file_put_contents(app()->getCachedConfigPath(), '<?php return '.var_export(config()->all(), true).';');
    }
}

class Kernel extends \Illuminate\Foundation\Console\Kernel
{
    protected $commands = [Run::class, Dispatch::class, CacheConfig::class];
}
