//! `cloison serve`

use crate::cli::Global;
use crate::cli::flags::NetworkFlags;
use crate::serve::ceiling::Ceiling;
use crate::serve::{self, Settings, state, tokens};
use crate::{Launcher, Policy, host};
use anyhow::{Context, Result};
use std::net::{SocketAddr, TcpListener};

#[derive(clap::Args)]
pub struct Arguments {
    /// The address to listen on
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:49980")]
    listen: SocketAddr,
    /// The image that the template `base` stands for
    #[arg(long, value_name = "IMAGE")]
    template: Option<String>,
    /// Let requests name this image
    #[arg(long, value_name = "PATTERN")]
    allow_image: Vec<String>,
    #[command(flatten)]
    network: NetworkFlags,
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let directory = host::data_home().context("there is no home directory")?.join("serve");
    state::make_directory(&directory)?;
    let key = tokens::load_key(&directory.join("key"))?;
    let listener = TcpListener::bind(arguments.listen)?;
    let address = listener.local_addr()?;
    let (url, domain) = (format!("http://{address}"), format!("localhost:{}", address.port()));
    println!("export E2B_API_URL={url}\nexport E2B_SANDBOX_URL={url}\nexport E2B_API_KEY={key}");
    let launcher = Launcher {
        state_root: global.root.clone(),
        backend: global.backend(),
        ..Launcher::new(std::env::current_exe()?)
    };
    let policy = Policy { no_workspace: true, ..Policy::from(&arguments.network) };
    let ceiling = Ceiling { policy, images: arguments.allow_image, sandboxes: 1000 };
    let default_template = arguments.template;
    serve::run(listener, Settings { directory, launcher, ceiling, default_template, url, domain, key })?;
    Ok(0)
}
