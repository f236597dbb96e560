//! Results go to standard output; questions and progress to standard error.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};
use caseledger_proto as pb;
use caseledger_shared::refusal::{is_unsafe_to_show, plain};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use prost_reflect::{DescriptorPool, DynamicMessage};

/// Like `println!`, but a closed pipe is an error to return rather than a panic.
macro_rules! say {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($line)*)
    }};
}

pub(crate) use say;

/// A path as one word of a shell command.
pub fn shell_word(path: &Path) -> Result<String> {
    Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned())
}

/// Rows under a header. No cell can move the cursor, break the line or reorder the text around it.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut aligned = tabwriter::TabWriter::new(Vec::new());
    for row in std::iter::once(header.map(String::from)).chain(rows) {
        writeln!(aligned, "{}", row.each_ref().map(|cell| plain(cell)).join("\t"))?;
    }
    let aligned = String::from_utf8(aligned.into_inner().map_err(io::Error::other)?).map_err(io::Error::other)?;
    let mut lines = aligned.lines().map(str::trim_end);
    let mut out = io::BufWriter::new(io::stdout());
    writeln!(out, "{}", console::style(lines.next().unwrap_or_default()).bold())?;
    lines.try_for_each(|line| writeln!(out, "{line}"))?;
    out.flush()
}

/// One line of JSON, which is also safe on a terminal.
pub fn say_json(text: &str) -> io::Result<()> {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unsafe_to_show(character) {
            true => line.push_str(&format!("\\u{:04x}", u32::from(character))),
            false => line.push(character),
        }
    }
    say!("{line}")
}

/// A message of `caseledger.v1` as one line of the JSON that grpcurl prints.
pub fn json<T: prost::Message>(message: &T) -> Result<()> {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(pb::DESCRIPTORS).unwrap_or_default());
    let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    let mut dynamic =
        DynamicMessage::new(POOL.get_message_by_name(&format!("caseledger.v1.{name}")).context("no such message")?);
    dynamic.transcode_from(message)?;
    Ok(say_json(&serde_json::to_string(&dynamic)?)?)
}

/// It shows only on a terminal, and goes when it is dropped.
pub fn progress(total: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts}, {{eta}} left"))
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}

#[derive(clap::Args)]
pub struct Confirmation {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Confirmation {
    pub fn ask(&self, question: &str) -> Result<()> {
        if !self.yes {
            ensure!(io::stdin().is_terminal(), "{} There is no terminal to ask on; say so with --yes", plain(question));
            eprint!("{} [y/N] ", plain(question));
            let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
            ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was done");
        }
        Ok(())
    }

    /// Asks before a file's name is recorded in place of what the file holds. `remedy` says how to record that.
    pub fn ask_if_file_name(&self, text: &str, remedy: &str) -> Result<()> {
        let (text, endings) = (text.trim(), [".md", ".txt", ".json", ".pdf", ".html", ".eml", ".docx"]);
        let is_one_word = !text.contains(char::is_whitespace) && !text.contains("://");
        let looks_so = text == "-" || is_one_word && endings.iter().any(|end| text.to_lowercase().ends_with(end));
        if looks_so || Path::new(text).is_file() {
            self.ask(&format!("{text:?} names a file, and {remedy}. Record only the name?"))?;
        }
        Ok(())
    }
}

/// The start of a case's id, which is enough to name it.
pub fn short_id(case_id: &str) -> String {
    case_id.trim_start_matches("urn:uuid:").chars().take(8).collect()
}

pub fn index(position: &Option<pb::LedgerPosition>) -> String {
    position.as_ref().map_or("-".into(), |position| position.log_index().to_string())
}

pub fn condition(case: &pb::CaseStatus) -> &'static str {
    case.state().as_str_name().trim_start_matches("CASE_CONDITION_")
}
