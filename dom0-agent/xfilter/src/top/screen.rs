//! Draws a sample.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Row, Table, TableState};

use super::sample::{RuleRate, Sample, VmRates};
use crate::output::or_dash;

pub const VM_HEADER: [&str; 10] =
    ["VM", "MODE", "PHASE", "PKT/S", "DROP/S", "HELD/S", "LOOKUP/S", "CACHED/S", "RULES", "KERNEL"];
pub const RULE_HEADER: [&str; 5] = ["ID", "ORIGIN", "HITS/S", "HITS", "RULE"];
const LATE_AFTER: Duration = Duration::from_secs(3);
const MAX_COLUMN_WIDTH: usize = 36;

pub fn vm_cells(vm: &VmRates) -> [String; 10] {
    [
        vm.name.clone(),
        vm.mode.clone(),
        vm.phase.clone(),
        vm.packets_per_sec.to_string(),
        vm.dropped_per_sec.to_string(),
        vm.held_per_sec.to_string(),
        vm.lookups_per_sec.to_string(),
        vm.cache_hits_per_sec.to_string(),
        vm.rules.to_string(),
        if vm.is_unreadable { "unreadable".into() } else { or_dash(vm.kernel.as_ref()) },
    ]
}

pub fn rule_cells(RuleRate { rule, observed, hits_per_sec }: &RuleRate) -> [String; 5] {
    [
        or_dash((!observed).then_some(rule.id)),
        if *observed { "observed".into() } else { rule.origin.clone() },
        hits_per_sec.to_string(),
        rule.hits.to_string(),
        rule.text.clone(),
    ]
}

pub struct Screen {
    sample: Sample,
    interval: Duration,
    /// Why the sample is not the latest.
    failure: Option<String>,
    /// By name, as rows change places.
    selected: Option<String>,
}

impl Screen {
    pub fn new(sample: Sample, interval: Duration) -> Self {
        Self { sample, interval, failure: None, selected: None }
    }

    pub fn update(&mut self, sample: Result<Sample>) {
        self.failure =
            sample.map(|sample| self.sample = sample).err().map(|error| error.to_string());
        if self.position().is_none() {
            self.select_all();
        }
    }

    fn position(&self) -> Option<usize> {
        self.sample.vms.iter().position(|vm| Some(&vm.name) == self.selected.as_ref())
    }

    pub fn select(&mut self, step: isize) {
        let next = self.position().map_or(0, |at| at.saturating_add_signed(step));
        let vms = &self.sample.vms;
        self.selected = vms.get(next).or(vms.last()).map(|vm| vm.name.clone());
    }

    pub fn select_all(&mut self) {
        self.selected = None;
    }

    fn warning(&self) -> Option<String> {
        let Sample { time, host, .. } = &self.sample;
        let is_late =
            Timestamp::now().duration_since(*time).unsigned_abs() > self.interval + LATE_AFTER;
        let warnings = [
            self.failure.clone(),
            is_late.then(|| "the agent does not answer".into()),
            host.paused_until.map(|until| format!("paused until {until:.0}")),
            host.braked_until.map(|until| format!("an outage is suspected until {until:.0}")),
            host.libvirt.as_ref().and_then(|libvirt| libvirt.problem.clone()),
            host.problems.first().cloned(),
        ];
        warnings.into_iter().flatten().next()
    }

    pub fn draw(&self, frame: &mut Frame<'_>) {
        let Sample { time, vms, rules, alerts, .. } = &self.sample;
        let height =
            u16::try_from(vms.len() + 3).unwrap_or(u16::MAX).min(frame.area().height * 2 / 5);
        let [title, vm_area, rule_area, alert_area, help] =
            frame.area().layout(&Layout::vertical([
                Constraint::Length(1),
                Constraint::Length(height),
                Constraint::Fill(3),
                Constraint::Fill(2),
                Constraint::Length(1),
            ]));
        let clock = time.strftime("%T UTC");
        let totals = format!("  {clock}  VMs: {}  rules: {}  ", vms.len(), rules.len());
        let warning = self.warning().unwrap_or_default();
        frame.render_widget(
            Line::from(vec!["xFilter".bold(), totals.into(), warning.red().bold()]),
            title,
        );
        frame.render_widget(Line::from("↑↓ one VM   Esc all VMs   q quit").dim(), help);

        let style = |vm: &VmRates| match vm.phase.as_str() {
            _ if vm.dropped_per_sec > 0 => Style::new().red(),
            "inspection" | "unfiltered" => Style::new().yellow(),
            "stopped" => Style::new().dim(),
            _ => Style::new(),
        };
        let rows = vms.iter().map(|vm| (vm_cells(vm), style(vm)));
        panel(frame, (vm_area, "VMs"), VM_HEADER, rows, self.position());

        let is_shown =
            |vm: &Option<String>| self.selected.is_none() || vm.is_none() || *vm == self.selected;
        let of = self.selected.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let rows = rules.iter().filter(|one| is_shown(&one.rule.vm)).take(rule_area.height.into());
        let style =
            |one: &RuleRate| if one.hits_per_sec > 0 { Style::new().bold() } else { Style::new() };
        let rows = rows.map(|one| (rule_cells(one), style(one)));
        panel(frame, (rule_area, &format!("Rules{of}")), RULE_HEADER, rows, None);

        let rows =
            alerts.iter().rev().filter(|alert| is_shown(&alert.vm)).take(alert_area.height.into());
        let rows = rows.map(|alert| {
            let time = alert.time.strftime("%T").to_string();
            (
                [time, or_dash(alert.vm.as_ref()), alert.kind.clone(), alert.message.clone()],
                Style::new(),
            )
        });
        panel(
            frame,
            (alert_area, &format!("Alerts{of}")),
            ["TIME", "VM", "KIND", "MESSAGE"],
            rows,
            None,
        );
    }
}

/// The last column takes the room that is left.
fn panel<const N: usize>(
    frame: &mut Frame<'_>,
    (area, title): (Rect, &str),
    header: [&str; N],
    rows: impl Iterator<Item = ([String; N], Style)>,
    selected: Option<usize>,
) {
    let rows: Vec<_> = rows.collect();
    let width = |column: usize| {
        let widest = rows
            .iter()
            .map(|(cells, _)| cells[column].len())
            .fold(header[column].len(), usize::max);
        Constraint::Length(widest.min(MAX_COLUMN_WIDTH).try_into().unwrap_or(u16::MAX))
    };
    let widths: Vec<_> = (0..N - 1).map(width).chain([Constraint::Fill(1)]).collect();
    let table =
        Table::new(rows.into_iter().map(|(cells, style)| Row::new(cells).style(style)), widths)
            .header(Row::new(header).cyan())
            .column_spacing(if area.width < 100 { 1 } else { 2 })
            .row_highlight_style(Style::new().reversed())
            .block(Block::new().borders(Borders::TOP).title(format!("─ {title} ")));
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(selected));
}
