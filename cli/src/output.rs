//! Writing results.

/// Like `println!`, but a closed pipe is an error to return rather than a panic.
macro_rules! say {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($line)*)
    }};
}

pub(crate) use say;

/// A path as one word of a shell command.
pub fn shell_word(path: &std::path::Path) -> anyhow::Result<String> {
    Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned())
}
