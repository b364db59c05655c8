//! Everything that is printed passes through here, so that no one's text can drive the terminal.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use comfy_table::presets;
use itertools::Itertools;
use serde::Serialize;

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const GREEN: Style = AnsiColor::Green.on_default();
pub(crate) const YELLOW: Style = AnsiColor::Yellow.on_default();
pub(crate) const RED: Style = AnsiColor::Red.on_default().bold();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Wide,
    Json,
    Yaml,
    Csv,
}

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Output {
    /// Print more columns, or data for programs; csv is only for usage
    #[arg(short = 'o', long = "output", global = true, ignore_case = true)]
    format: Option<Format>,
}

impl Output {
    pub(crate) fn is_wide(self) -> bool {
        self.format == Some(Format::Wide)
    }

    pub(crate) fn is_json(self) -> bool {
        self.format == Some(Format::Json)
    }

    pub(crate) fn is_yaml(self) -> bool {
        self.format == Some(Format::Yaml)
    }

    pub(crate) fn is_csv(self) -> bool {
        self.format == Some(Format::Csv)
    }

    /// Prints `data` if JSON or YAML was asked for, and otherwise lets `for_people` print.
    pub(crate) fn show(self, data: &impl Serialize, for_people: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.format {
            Some(Format::Json) => write(&json(data)?),
            Some(Format::Yaml) => write(&yaml(data)?),
            Some(Format::Wide | Format::Csv) | None => for_people(),
        }
    }
}

/// Control characters, and those that reorder or break a line.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out whatever a terminal would act on, in the way of JSON.
fn printable(text: &str) -> String {
    let spell = |it: char| if is_unsafe(it) { format!("\\u{:04x}", u32::from(it)) } else { it.into() };
    text.chars().map(spell).collect()
}

fn json(data: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(data)?.lines().map(printable).join("\n"))
}

fn yaml(data: &impl Serialize) -> Result<String> {
    let text = serde_saphyr::to_string(data)?;
    // YAML has escapes only inside double quotes, which JSON, a part of YAML, always uses.
    if text.chars().any(|it| it != '\n' && is_unsafe(it)) { json(data) } else { Ok(text.trim_end().into()) }
}

/// Colours are dropped unless standard output is a terminal that wants them.
fn write(safe: &str) -> Result<()> {
    Ok(writeln!(anstream::stdout(), "{safe}")?)
}

pub(crate) fn line(text: &str) -> Result<()> {
    write(&printable(text))
}

/// One line, in parts that each have a style.
pub(crate) fn styled(parts: &[(Style, &str)]) -> Result<()> {
    let parts = parts.iter().filter(|(_, text)| !text.is_empty());
    write(&parts.map(|(style, text)| format!("{style}{}{style:#}", printable(text))).join(""))
}

pub(crate) fn document(data: &impl Serialize) -> Result<()> {
    write(&yaml(data)?)
}

pub(crate) fn json_document(data: &impl Serialize) -> Result<()> {
    write(&json(data)?)
}

/// Tells the person, on standard error, what is no part of the result.
pub(crate) fn note(text: &str) {
    _ = writeln!(anstream::stderr(), "{}", printable(text));
}

pub(crate) fn error(error: &anyhow::Error) {
    _ = writeln!(anstream::stderr(), "{RED}error:{RED:#} {}", printable(&format!("{error:#}")));
}

/// As kubectl writes an age, in its two largest units: `1m30s`, `4d23h`.
pub(crate) fn duration(seconds: i64) -> String {
    let units = [(86_400, i64::MAX, "d"), (3600, 24, "h"), (60, 60, "m"), (1, 60, "s")];
    let parts = units.map(|(size, most, unit)| (seconds.max(0) / size % most, unit));
    let largest = parts.iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    Some(largest.map(|(count, unit)| format!("{count}{unit}")).join(""))
        .filter(|it| !it.is_empty())
        .unwrap_or("0s".into())
}

/// A heading, whether the column is shown, and how to fill its cells.
pub(crate) type Column<'a, Row> = (&'static str, bool, &'a dyn Fn(&Row) -> String);

pub(crate) fn table<Row>(rows: &[Row], columns: &[Column<Row>]) -> Result<()> {
    table_from(0, rows, columns)
}

/// Leaves out the first lines, of which the heading is one. They still set the columns' widths.
pub(crate) fn table_from<Row>(first_line: usize, rows: &[Row], columns: &[Column<Row>]) -> Result<()> {
    let shown = || columns.iter().filter(|(_, is_shown, _)| *is_shown);
    let cell = |text: String| if text.is_empty() { "-".into() } else { printable(&text) };
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::NOTHING).set_header(shown().map(|(heading, ..)| heading));
    table.add_rows(rows.iter().map(|row| shown().map(|(.., fill)| cell(fill(row))).collect_vec()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    write(&table.trim_fmt().lines().skip(first_line).join("\n"))
}

pub(crate) fn csv<Row>(rows: &[Row], columns: &[Column<Row>]) -> Result<()> {
    let shown = || columns.iter().filter(|(_, is_shown, _)| *is_shown);
    write(&shown().map(|(heading, ..)| heading).join(","))?;
    rows.iter().try_for_each(|row| write(&shown().map(|(.., fill)| csv_cell(&fill(row))).join(",")))
}

/// An apostrophe keeps a spreadsheet from running the cell as a formula.
fn csv_cell(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    let cell = format!("{guard}{}", printable(text));
    if cell.contains([',', ';', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn durations_are_read_and_written_in_days() {
        for (written, shown) in
            [("90s", "1m30s"), (" 2D\r\n", "2d"), ("119h59m", "4d23h"), ("1w", "7d"), ("0", "0s")]
        {
            assert_eq!(duration(crate::change::duration(written).unwrap().as_secs() as i64), shown);
        }
    }

    #[test]
    fn a_csv_cell_stays_one_cell_of_text() {
        for (text, cell) in [
            ("web-1", "web-1"),
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("-2,\"x\"", "\"'-2,\"\"x\"\"\""),
            ("a;=1", "\"a;=1\""),
            ("a\r\n+1", "a\\u000d\\u000a+1"),
        ] {
            assert_eq!(csv_cell(text), cell);
        }
    }

    #[test]
    fn no_format_lets_text_drive_the_terminal_and_data_survives_it() {
        for text in
            ["\x1b[2J", "\x1b]0;title\x07", "\u{9b}31m", "a\rb", "a\nb", "\u{202e}cba", "\x7f", "é: #"]
        {
            assert!(!printable(text).chars().any(is_unsafe), "{text:?}");
            let data = json!({ "message": text });
            let json = json(&data).unwrap();
            let yaml = yaml(&data).unwrap();
            assert!(!format!("{json}{yaml}").replace('\n', "").chars().any(is_unsafe), "{text:?}");
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), data);
            assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), data);
        }
    }
}
