//! `xfilter top`

mod sample;
mod screen;

use std::io::{IsTerminal, stdout};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use self::sample::{Sample, Sampler};
use self::screen::Screen;
use super::duration;
use super::output::{Output, titled};

const KEYS_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Command {
    /// The time between two samples
    #[arg(long, short = 'd', value_name = "DURATION", default_value = "1s", value_parser = duration)]
    interval: Duration,
    /// Print one sample and end, as when the output is not a terminal
    #[arg(long)]
    once: bool,
}

impl Command {
    pub fn run(self, output: Output) -> Result<()> {
        let mut sampler = Sampler::default();
        let first = sampler.take()?;
        if self.once || output.json || !stdout().is_terminal() {
            std::thread::sleep(self.interval);
            return output.show(&sampler.take()?, |Sample { vms, rules, .. }| {
                let vms = titled(screen::VM_HEADER, vms.iter().map(screen::vm_cells));
                format!(
                    "{vms}\n\n{}",
                    titled(screen::RULE_HEADER, rules.iter().map(screen::rule_cells))
                )
            });
        }
        // On a thread of its own, so that the keys work while the agent hangs.
        let (sender, samples) = sync_channel(1);
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(self.interval);
                if sender.send(sampler.take()).is_err() {
                    break;
                }
            }
        });
        let watched = watch(&mut ratatui::try_init()?, Screen::new(first, self.interval), &samples);
        ratatui::restore();
        watched
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    samples: &Receiver<Result<Sample>>,
) -> Result<()> {
    loop {
        samples.try_iter().for_each(|sample| screen.update(sample));
        terminal.draw(|frame| screen.draw(frame))?;
        if !event::poll(KEYS_EVERY)? {
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        match key.code {
            KeyCode::Char('q' | 'Q') => return Ok(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Down | KeyCode::Char('j') => screen.select(1),
            KeyCode::Up | KeyCode::Char('k') => screen.select(-1),
            KeyCode::PageDown => screen.select(10),
            KeyCode::PageUp => screen.select(-10),
            KeyCode::Esc => screen.select_all(),
            _ => {}
        }
    }
}
