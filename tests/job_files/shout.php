<?php
[, $letter, $reply] = $argv;
$text = file_get_contents($letter);
file_put_contents($reply, strtoupper($text));
echo json_encode(['words' => str_word_count($text)]);
