//! What the supervisor can tell the network gofer.

use abi::errno::*;
use cloison_gofer::net::protocol::{NAME_SERVER, Opened, Request, channel};
use cloison_gofer::net::{Broker, Client, ControlMessage, NetnsMode, Policy, Reach, Resolver, Settings};
use cloison_gofer::wire;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::OwnedFd;

fn await_input(fd: &OwnedFd) {
    assert_eq!(
        poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec { tv_sec: 30, tv_nsec: 0 })),
        Ok(1)
    );
}

#[test]
fn cutting_off_ends_connections_and_refuses_new_ones() {
    let ((link, sentry), (control, supervisor)) = (wire::pair().unwrap(), wire::pair().unwrap());
    let (policy, resolver) = (Policy { reach: Reach::Nothing, rules: Vec::new() }, Resolver::new("", ""));
    let settings = Settings {
        policy,
        resolver,
        resolver_updates: None,
        netns_mode: NetnsMode::Host,
        published: Vec::new(),
        secret_config: None,
        sentry,
        supervisor,
    };
    std::thread::spawn(|| Broker::new(settings).unwrap().serve());
    wire::send(&control, &ControlMessage::SetSecretsAndProxies(Vec::new(), Box::default()), &[]).unwrap();
    // The gofer answers for the name server itself, so no host socket is made.
    let client = Client::new(link);
    let opening = client.open(Request::Connect(NAME_SERVER)).unwrap();
    await_input(&opening);
    let stream = channel::receive_stream::<Opened>(&opening).unwrap().1.unwrap();

    wire::send(&control, &ControlMessage::CutOff, &[]).unwrap();
    await_input(&stream);
    assert_eq!(rustix::io::read(&stream, &mut [0]), Ok(0));
    assert_eq!(client.open(Request::Connect(NAME_SERVER)).err(), Some(ENETDOWN));
}
