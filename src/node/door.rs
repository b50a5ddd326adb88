//! A shard's QUIC listener: who has come, and what each of their streams is for.

use std::rc::Rc;
use std::time::Duration;

use abreast_net::frame::{self, Outgoing};
use abreast_net::hello::{self, Claim, LoginReply, LoginStep, Purpose, Stream};
use abreast_net::quic::{self, Listener};
use abreast_net::{NetError, tls};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::{Clients, Visit};
use crate::access::{LOGIN_TIMEOUT, Place, Visitor};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn accept(listener: Listener, clients: Rc<Clients>) {
    while let Some(mut arrival) = listener.accept().await {
        let clients = clients.clone();
        spawn_local(async move {
            if let Some(connection) = arrival.handshake().await {
                drop(arrival);
                receive(clients, connection).await;
            }
        });
    }
}

async fn receive(clients: Rc<Clients>, connection: quinn::Connection) {
    let visitor = Visitor::new(connection.remote_address().ip(), tls::peer_certificate(&connection).as_deref());
    let place = match visitor.node().is_none().then(|| clients.commons.guard.admit(visitor.address)).transpose() {
        Ok(place) => Rc::new(place),
        Err(why) => return connection.close(0u32.into(), why.as_bytes()),
    };
    let visit = Visit::new(clients, visitor);
    let streams = async {
        while let Ok(stream) = connection.accept_bi().await {
            spawn_local(serve(visit.clone(), connection.clone(), stream, place.clone()));
        }
    };
    if visit.check_known().is_ok() {
        welcome(&connection, &place);
    }
    let overstays = async {
        sleep(LOGIN_TIMEOUT).await;
        if visit.check_known().is_ok() {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        () = streams => {}
        () = overstays => connection.close(0u32.into(), b"it did not log in in time"),
    }
}

fn welcome(connection: &quinn::Connection, place: &Option<Place>) {
    quic::welcome(connection);
    place.iter().for_each(Place::prove);
}

async fn serve(
    visit: Rc<Visit>,
    connection: quinn::Connection,
    stream: (quinn::SendStream, quinn::RecvStream),
    place: Rc<Option<Place>>,
) {
    let admit = |purpose, claim: Option<Claim>, _| match claim {
        Some(Claim { node, .. }) if visit.image().removed.contains(&node) => Err(crate::controller::removed(node)),
        _ if purpose == Purpose::Login => Ok(()),
        _ => visit.check_known(),
    };
    let greeting = hello::accept(&connection, stream, visit.claim.cluster, visit.claim.node, admit);
    match timeout(HELLO_TIMEOUT, greeting).await {
        Ok(Ok((stream, Purpose::Requests, _))) => visit.serve(stream).await,
        Ok(Ok((mut stream, Purpose::Login, _))) => match timeout(LOGIN_TIMEOUT, log_in(&visit, &mut stream)).await {
            Ok(Ok(())) => welcome(&connection, &place),
            Ok(Err(error)) => stream.refuse(&error).await,
            Err(_) => {}
        },
        Ok(Ok((stream, lane, Some(follower)))) => {
            visit.neighbours.downstreams.serve(&visit.neighbours, stream, lane, follower).await
        }
        _ => {}
    }
}

async fn log_in(visit: &Visit, stream: &mut Stream) -> Result<(), NetError> {
    let LoginStep(greeting) = stream.frames.next().await?.decode()?;
    let challenge = visit.guard().challenge(&*visit.first_image().await?, None, &greeting)?;
    let reply = |message: &str| [Outgoing::of(&LoginReply(challenge.verifier.mechanism, message.into()))];
    frame::write(&mut stream.send, reply(&challenge.message)).await?;
    let LoginStep(proof) = stream.frames.next().await?.decode()?;
    frame::write(&mut stream.send, reply(&visit.log_in(&challenge, &proof).await?)).await
}
