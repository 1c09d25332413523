"""A real terminal, for commands that draw or ask."""

import shlex
import subprocess
from pathlib import Path

from .waiting import wait_for


class Terminal:
    def __init__(self, agent, *arguments, size=(120, 30)):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", agent.folder / "tmux"]
        self._environment = agent.environment | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        command = f"{shlex.join(map(str, [agent.program, *arguments]))}; echo status $?; read end"
        self.tmux("new-session", "-d", "-x", size[0], "-y", size[1], "-c", agent.folder, command)

    def tmux(self, *arguments):
        command = [*self._tmux, *map(str, arguments)]
        return subprocess.check_output(command, env=self._environment, text=True)

    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    def await_text(self, text):
        try:
            return wait_for(lambda: text in (screen := self.screen()) and screen, repr(text))
        except TimeoutError as error:
            error.add_note(self.screen())
            raise

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        server = self.tmux("display-message", "-p", "#{pid}").strip()
        self.tmux("kill-server")
        wait_for(lambda: not Path(f"/proc/{server}/exe").exists(), "tmux to end")
