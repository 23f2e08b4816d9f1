//! Resolves a DNS query that the policy allows, from the hosts file or a name server.

use super::dns::{self, Code, Question};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

const PORT: u16 = 53;
/// The C library's `MAXNS`.
const MAX_SERVERS: usize = 3;
/// Short enough that the second server is tried before a guest's resolver gives up.
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
/// The most that UDP carries without extensions.
pub const MAX_DATAGRAM: usize = 512;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Resolver {
    pub(super) servers: Vec<SocketAddr>,
    /// The domains to search for the name of a proxy.
    domains: Vec<String>,
    hosts: Vec<(String, IpAddr)>,
}

fn lines(text: &str) -> impl Iterator<Item = std::str::SplitWhitespace<'_>> {
    text.lines().filter_map(|line| line.split(['#', ';']).next()).map(str::split_whitespace)
}

impl Resolver {
    /// From the text of a resolv.conf and of a hosts file.
    pub fn new(configuration: &str, hosts: &str) -> Self {
        let server = |mut words: std::str::SplitWhitespace<'_>| {
            let address = words.next().filter(|key| *key == "nameserver").and(words.next())?;
            format!("{address}:{PORT}").parse().or(format!("[{address}]:{PORT}").parse()).ok()
        };
        let mut servers: Vec<_> = lines(configuration).filter_map(server).take(MAX_SERVERS).collect();
        if servers.is_empty() {
            servers.push((Ipv4Addr::LOCALHOST, PORT).into());
        }
        let entries = lines(hosts).filter_map(|mut words| Some((words.next()?.parse().ok()?, words)));
        let hosts = entries.flat_map(|(address, names)| {
            names.filter_map(move |name| Some((dns::normal_name(name)?, address)))
        });
        let search = |mut words: std::str::SplitWhitespace<'_>| {
            matches!(words.next(), Some("search" | "domain"))
                .then(|| words.filter_map(dns::normal_name).collect())
        };
        let domains = lines(configuration).filter_map(search).last().unwrap_or_default();
        Self { servers, domains, hosts: hosts.collect() }
    }

    /// Resolves a host for the gofer's own use. `host` is an address, or a name as `normal_name` returns it.
    pub(super) async fn addresses_of(&self, host: &str) -> Vec<IpAddr> {
        let (mut addresses, listed) = (Vec::from_iter(host.parse()), self.listed(host));
        addresses.extend(listed);
        let mut names: Vec<_> = self.domains.iter().map(|domain| format!("{host}.{domain}")).collect();
        names.insert(if host.contains('.') { 0 } else { names.len() }, host.into());
        for query in names.iter().flat_map(|name| dns::queries_for(name)) {
            if let Some(question) = Question::parse(&query).filter(|_| addresses.is_empty()) {
                addresses = self.resolve(&question).await.1;
            }
        }
        addresses
    }

    fn listed(&self, name: &str) -> Vec<IpAddr> {
        let listed: Vec<_> = self.hosts.iter().filter(|entry| entry.0 == name).map(|entry| entry.1).collect();
        if listed.is_empty() && dns::is_localhost(name) { dns::LOCALHOST.into() } else { listed }
    }

    /// The response, and the addresses that it gives.
    pub(super) async fn resolve(&self, question: &Question<'_>) -> (Vec<u8>, Vec<IpAddr>) {
        let listed = self.listed(&question.name);
        if !listed.is_empty() && question.is_for_addresses() {
            return (question.answer(&listed), listed);
        }
        for server in &self.servers {
            if let Ok(Ok(response)) = tokio::time::timeout(QUERY_TIMEOUT, ask(*server, question)).await
                && dns::is_conclusive(&response)
                && let Some(addresses) = question.addresses_in(&response)
            {
                return (response, addresses);
            }
        }
        (question.fail(Code::Failure), Vec::new())
    }
}

async fn ask(server: SocketAddr, question: &Question<'_>) -> io::Result<Vec<u8>> {
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    let id = u16::from_ne_bytes(id);
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, query) = (UdpSocket::bind((any, 0)).await?, question.upstream_query(id));
    socket.connect(server).await?;
    socket.send(&query).await?;
    let response = loop {
        let mut response = Vec::with_capacity(8 * MAX_DATAGRAM);
        socket.recv_buf(&mut response).await?;
        if let Some(response) = question.response_for_client(id, response) {
            break response;
        }
    };
    if !dns::is_truncated(&response) {
        return Ok(response);
    }
    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, &query).await?;
    question
        .response_for_client(id, read_message(&mut stream).await?)
        .ok_or(io::ErrorKind::InvalidData.into())
}

pub async fn read_message(stream: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.and(Ok(message))
}

pub async fn write_message(stream: &mut (impl AsyncWriteExt + Unpin), message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}
