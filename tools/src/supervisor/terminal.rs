//! The caller's terminal, which is relayed and never lent.

use crate::logging;
use anyhow::{Context, Result};
use rustix::termios::{self, OptionalActions, Termios};
use sentry::config::WindowSize;
use std::os::fd::BorrowedFd;

/// While this exists, every key goes to the sandbox's own terminal untouched.
pub struct RawMode {
    terminal: BorrowedFd<'static>,
    original: Termios,
}

impl RawMode {
    pub fn enter(terminal: BorrowedFd<'static>) -> Result<Self> {
        let original = termios::tcgetattr(terminal).context("cannot read the terminal's mode")?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(terminal, OptionalActions::Now, &raw).context("cannot set the terminal's mode")?;
        logging::set_terminal_is_raw(true);
        Ok(Self { terminal, original })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        logging::set_terminal_is_raw(false);
        // It fails only for a terminal that has hung up.
        let _ = termios::tcsetattr(self.terminal, OptionalActions::Now, &self.original);
    }
}

pub fn is_in_background(terminal: BorrowedFd<'_>) -> bool {
    termios::tcgetpgrp(terminal).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

pub fn window_size(terminal: BorrowedFd<'_>) -> WindowSize {
    termios::tcgetwinsize(terminal)
        .map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col })
        .unwrap_or_default()
}
