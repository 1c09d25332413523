<?php
echo gethostbyname($_GET["name"]);
