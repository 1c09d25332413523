<?php
$options = ["http" => ["timeout" => 20]];
echo file_get_contents("http://pay.example:443/charge", false, stream_context_create($options));
