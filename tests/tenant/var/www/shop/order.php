<?php
echo mail("owner@owner.example", $_GET["subject"], "An order.") ? "sent" : "failed";
