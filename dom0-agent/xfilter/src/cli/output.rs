//! Prints a result as JSON or for people.

use std::fmt::Display;
use std::io::{Write, stdout};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn show<T: Serialize>(self, value: &T, readable: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string(value)? } else { readable(value) };
        let text = text.trim_end_matches('\n');
        if !text.is_empty() {
            writeln!(stdout().lock(), "{text}")?;
        }
        Ok(())
    }
}

/// The first row may be a header.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn titled<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table([header.map(str::to_owned)].into_iter().chain(rows))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}
