<?php

namespace App;

// Writes each of its runs in the app's journal, and does what `steps` has for that run.
class Errand implements \Illuminate\Contracts\Queue\ShouldQueue
{
    use \Illuminate\Bus\Queueable, \Illuminate\Queue\InteractsWithQueue;

    public $label = 'errand', $steps = [], $text = '', $lasts = null;
    public $tries, $timeout, $backoff, $maxExceptions, $failOnTimeout;
    private $hidden = "São Paulo 東京 🚀\u{2028}";

    public static function of(array $properties)
    {
        $job = ($properties['encrypted'] ?? false) ? new SecretErrand : new Errand;
        foreach (array_diff_key($properties, ['encrypted' => 1, 'then' => 1]) as $name => $value) {
            $job->$name = $value;
        }

        return isset($properties['then']) ? $job->chain(array_map([self::class, 'of'], $properties['then'])) : $job;
    }

    public function retryUntil()
    {
        return $this->lasts === null ? null : time() + $this->lasts;
    }

    public function handle()
    {
        $run = count(glob(storage_path("runs/$this->label.*")));
        touch(storage_path("runs/$this->label.$run"));
        $this->note('ran', ['queue' => $this->job->getQueue(), 'arguments' => array_map(fn ($one) => substr($one, 0, 22), $_SERVER['argv']),
            'payload' => hash('sha256', $this->job->getRawBody()), 'text' => md5($this->text), 'hidden' => $this->hidden,
            'greeting' => config('app.greeting'), 'environment' => getenv(), 'folder' => getcwd(), 'pid' => getmypid()]);
        foreach (explode(';', $this->steps[min($run, count($this->steps) - 1)] ?? '') as $step) {
            [$verb, $what] = explode(' ', "$step ", 2);
            $this->perform($verb, trim($what));
        }
        $this->note('ended');
    }

    private function perform($verb, $what)
    {
        match ($verb) {
            '' => null,
            'throw' => throw new \RuntimeException($what),
            'release' => $this->release((int) $what),
            'fail' => $this->fail(new \DomainException($what)),
            'sleep' => usleep($what * 1e6),
            'print' => print($what === 'payload' ? $this->job->getRawBody() : $this->text),
            'warn' => fwrite(STDERR, $what),
            'exit' => exit((int) $what),
            'dispatch' => dispatch(self::of(['label' => $what])),
            'await' => retry(3000, fn () => file_exists(base_path($what)) || throw new \Exception, 10),
        };
    }

    public function failed($error)
    {
        $this->note('failed', ['error' => $error?->getMessage()]);
    }

    private function note($event, $facts = [])
    {
        $line = json_encode(['label' => $this->label, 'event' => $event, 'at' => microtime(true)] + $facts);
        file_put_contents(storage_path('journal'), "$line\n", FILE_APPEND | LOCK_EX);
    }
}

class SecretErrand extends Errand implements \Illuminate\Contracts\Queue\ShouldBeEncrypted
{
}
