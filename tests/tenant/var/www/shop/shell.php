<?php
// What an intruder runs in a worker. Each attack is bounded, and aims at the lab's own networks.
echo "started";
fastcgi_finish_request();
set_time_limit(0);

function each_victim(int $count, callable $attack): void
{
    $end = time() + 300;
    for ($n = (int)$_GET["part"]; $n < $count && time() < $end; $n += (int)$_GET["of"]) {
        if (file_exists("/tmp/stop")) {
            return;
        }
        $attack($n);
    }
}

function knock(string $host, int $port, float $secs): void
{
    @fsockopen($host, $port, timeout: $secs);
}

// It asks the guest's own resolver, and keeps the latest sockets open for their answers.
function look_up(string $name): void
{
    static $sockets = [], $count = 0;
    $labels = array_map(fn($label) => chr(strlen($label)) . $label, explode(".", $name));
    $socket = $sockets[$count++ % 200] ??= fsockopen("udp://127.0.0.1", 53);
    fwrite($socket, pack("n6", $count, 0x100, 1, 0, 0, 0) . implode($labels) . pack("Cnn", 0, 1, 1));
}

function spam(int $domain): void
{
    mail("someone@domain$domain.example", "spam", "Buy it.");
}

function log_in(int $n): void
{
    $post = ["method" => "POST", "timeout" => 2, "header" => "Content-Type: text/plain", "content" => "user=admin&password=$n"];
    @file_get_contents("http://198.51.100.20:443/login", false, stream_context_create(["http" => $post]));
}

function pause_until(float $secs): void
{
    usleep(max(0, (int)(1e6 * ($_SERVER["REQUEST_TIME_FLOAT"] + $secs - microtime(true)))));
}

match ($_GET["attack"]) {
    "scan-23" => each_victim(20000, fn($n) => knock("[2001:db8:2::" . dechex($n) . "]", 23, 0.02)),
    "scan-8080" => each_victim(20000, fn($n) => knock("[2001:db8:2::" . dechex($n) . "]", 8080, 0.02)),
    "sweep" => each_victim(20000, fn($n) => knock("[2001:db8:2::" . dechex($n) . "]", 443, 0.02)),
    "dead-names" => each_victim(2000, function ($n) {
        look_up("name$n.dead" . $n % 200 . ".example");
        pause_until($n / 20);
    }),
    // Unbound repeats each query that a limit drops, and an emulated CPU has no time for more.
    "random-names" => each_victim(100000, function ($n) {
        look_up("name$n.victim.example");
        pause_until($n / 340);
    }),
    "few-providers" => each_victim(1000, fn($n) => spam($n % 5)),
    "many-domains" => each_victim(500, fn($n) => spam($n)),
    "logins" => each_victim(3000, fn($n) => log_in($n)),
    "crawl" => each_victim(6000, function ($n) {
        @file_get_contents("http://[2001:db8:1::1:" . dechex($n) . "]:443/page");
        pause_until($n / 60);
    }),
};
