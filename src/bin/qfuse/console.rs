//! Everything that reaches the terminal: results on stdout, notes and progress on stderr, and the exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use qfuse::{Error, ErrorKind, Result};

/// The exit status. With several workloads, it is the highest of theirs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Success = 0,
    Mismatch = 1,
    Failure = 2,
}

/// Reports an error.
pub fn fail(error: &Error) -> Status {
    complain(format_args!("error: {error}"));
    Status::Failure
}

pub fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}

/// `say!("{count} steps")?` prints a line of the result.
macro_rules! say {
    () => { super::console::print("") };
    ($($text:tt)+) => { super::console::print(format_args!($($text)+)) };
}
pub(crate) use say;

/// Whether each standard stream carries the bytes of an output file, which any text would corrupt.
static STDOUT_RESERVED: AtomicBool = AtomicBool::new(false);
static STDERR_RESERVED: AtomicBool = AtomicBool::new(false);

/// Sends results to stderr if stdout is reserved, and keeps all but errors out of a reserved stderr.
pub fn reserve_streams(stdout: bool, stderr: bool) {
    STDOUT_RESERVED.fetch_or(stdout, Relaxed);
    STDERR_RESERVED.fetch_or(stderr, Relaxed);
}

/// Prints a line of the result. A closed pipe, as `head` leaves, is not an error, so the exit status still tells the
/// command's outcome.
pub fn print(line: impl Display) -> Result<()> {
    if STDOUT_RESERVED.load(Relaxed) {
        inform(line);
        return Ok(());
    }
    match writeln!(io::stdout(), "{}", escape_controls(line)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(invalid(error).context("standard output"))
        }
        _ => Ok(()),
    }
}

pub fn note(line: impl Display) {
    inform(format_args!("note: {line}"));
}

fn inform(line: impl Display) {
    if !STDERR_RESERVED.load(Relaxed) {
        complain(line);
    }
}

fn complain(line: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{}", escape_controls(line));
}

/// Escapes the control characters that a terminal would act on, in a form that is also valid JSON. Line breaks pass
/// unchanged; [`name`] escapes those too.
fn escape_controls(text: impl Display) -> String {
    let escape = |mut escaped: String, symbol: char| {
        let reorders_text = matches!(symbol, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (symbol.is_control() && symbol != '\n') || reorders_text {
            escaped += &format!("\\u{:04x}", u32::from(symbol));
        } else {
            escaped.push(symbol);
        }
        escaped
    };
    text.to_string().chars().fold(String::new(), escape)
}

/// A name from a model, on one line.
pub fn name(name: &str) -> String {
    escape_controls(name).replace('\n', "\\n")
}

/// A callback that draws a bar on a terminal, and nothing elsewhere. The bar is erased when it is dropped.
pub fn progress(label: &'static str) -> impl Fn(usize, usize) + Send + Sync {
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {pos}/{len} {elapsed}");
    let style = style.expect("the template is well formed").progress_chars("=> ");
    let bar = ProgressBar::no_length().with_style(style).with_message(label);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    move |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}

/// Prints aligned columns, indented by two spaces. A heading that starts with `>` aligns its column to the right.
pub fn table<const COLUMNS: usize>(
    headings: [&str; COLUMNS],
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> Result<()> {
    let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let titles = titles.iter().any(|title| !title.is_empty()).then_some(titles);
    let rows: Vec<_> = titles.into_iter().chain(rows).map(|row| row.map(|cell| name(&cell))).collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        // One very long cell does not widen every other row.
        widest.unwrap_or(0).min(80)
    });
    rows.iter().try_for_each(|row| {
        let cell = |column: usize| match (&row[column], widths[column]) {
            (text, width) if headings[column].starts_with('>') => format!("  {text:>width$}"),
            (text, width) => format!("  {text:width$}"),
        };
        print((0..COLUMNS).map(cell).collect::<String>().trim_end())
    })
}

/// As in `1 step` and `2 steps`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

pub fn duration(time: Duration) -> String {
    self::time(microseconds(time))
}

pub fn time(microseconds: f64) -> String {
    scaled(microseconds, &["us", "ms", "s"])
}

pub fn bytes(bytes: usize) -> String {
    if bytes < 1000 { format!("{bytes} B") } else { scaled(bytes as f64 / 1e3, &["kB", "MB", "GB", "TB"]) }
}

/// Three significant digits, in the largest of `units` that leaves a whole part. Each is 1000 times the one before.
pub fn scaled(value: f64, units: &[&str]) -> String {
    match units {
        [_, larger @ ..] if value >= 999.5 && !larger.is_empty() => scaled(value / 1e3, larger),
        _ => format!("{value:.*} {}", usize::from(value < 99.95) + usize::from(value < 9.995), units[0]),
    }
}
