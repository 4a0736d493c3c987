//! How two roles prove to each other that they hold the cluster secret, without sending it.
//!
//! The caller sends [`OPENING`] and a nonce, and the listener a [`Reply`] and its own nonce. Each then sends an HMAC of
//! its side's name and both nonces. The caller goes first, so a stranger who dials a port gets nothing to guess from.

use std::io;

use aws_lc_rs::{hmac, rand};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// No HTTP request or TLS record starts with its first byte.
pub const OPENING: &[u8; 10] = b"\0flotilla1";
const CALLER: &[u8] = b"caller";
const LISTENER: &[u8] = b"listener";

type Nonce = [u8; 32];

#[derive(Clone, Copy)]
enum Reply {
    NoSecret = 1,
    Challenge,
    Accepted,
    WrongSecret,
    NeedsTls,
}

/// Proves the first of `keys`, if there are any, and requires the same of the listener.
pub async fn call(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), keys: &[hmac::Key]) -> io::Result<()> {
    let own = nonce()?;
    send(stream, &[OPENING, &own]).await?;
    let key = match (reply(stream).await?, keys.first()) {
        (Reply::Challenge, Some(key)) => key,
        (Reply::NoSecret, None) => return Ok(()),
        (Reply::NeedsTls, _) => return Err(refusal("it needs mutual TLS; give this process the --cluster-tls flags")),
        (_, None) => return Err(refusal("it needs the cluster secret; give this process --cluster-secret")),
        (_, Some(_)) => return Err(refusal("it has no cluster secret; give it --cluster-secret")),
    };
    let theirs = receive(stream).await?;
    send(stream, &[hmac::sign(key, &claim(CALLER, &own, &theirs)).as_ref()]).await?;
    let is_accepted = matches!(reply(stream).await?, Reply::Accepted);
    if !is_accepted || hmac::verify(key, &claim(LISTENER, &own, &theirs), &receive(stream).await?).is_err() {
        return Err(wrong_secret());
    }
    Ok(())
}

/// Succeeds if the caller proves any of `keys`, or there are none.
pub async fn answer(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), keys: &[hmac::Key]) -> io::Result<()> {
    let theirs = opening(stream).await?;
    if keys.is_empty() {
        return send(stream, &[&[Reply::NoSecret as u8]]).await;
    }
    let own = nonce()?;
    send(stream, &[&[Reply::Challenge as u8], &own]).await?;
    let proof = receive(stream).await?;
    match keys.iter().find(|key| hmac::verify(key, &claim(CALLER, &theirs, &own), &proof).is_ok()) {
        Some(key) => {
            let proof = hmac::sign(key, &claim(LISTENER, &theirs, &own));
            send(stream, &[&[Reply::Accepted as u8], proof.as_ref()]).await
        }
        None => send(stream, &[&[Reply::WrongSecret as u8]]).await.and(Err(wrong_secret())),
    }
}

/// Turns away a caller that should have begun with TLS.
pub async fn demand_tls(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Error {
    if opening(stream).await.is_ok() {
        let _ = send(stream, &[&[Reply::NeedsTls as u8]]).await;
    }
    refusal("it does not use mutual TLS; give it the --cluster-tls flags")
}

pub fn refusal(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, cause.into())
}

fn wrong_secret() -> io::Error {
    refusal("it has another cluster secret; give every role the same --cluster-secret")
}

fn claim(side: &[u8], callers: &Nonce, listeners: &Nonce) -> Vec<u8> {
    [OPENING, side, callers, listeners].concat()
}

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    rand::fill(&mut nonce).map_err(|_| io::Error::other("the system has no random numbers"))?;
    Ok(nonce)
}

async fn opening(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Nonce> {
    let mut opening = [0; OPENING.len()];
    stream.read_exact(&mut opening).await?;
    if &opening != OPENING {
        return Err(io::Error::other("it speaks an unknown protocol"));
    }
    receive(stream).await
}

async fn reply(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Reply> {
    let byte = stream.read_u8().await?;
    let replies = [Reply::NoSecret, Reply::Challenge, Reply::Accepted, Reply::WrongSecret, Reply::NeedsTls];
    replies
        .into_iter()
        .find(|&reply| reply as u8 == byte)
        .ok_or_else(|| refusal("it is not a role of a Flotilla cluster"))
}

async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), parts: &[&[u8]]) -> io::Result<()> {
    stream.write_all(&parts.concat()).await?;
    stream.flush().await
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    fn keys(secrets: &[&str]) -> Vec<hmac::Key> {
        secrets.iter().map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())).collect()
    }

    /// Whether the caller and the listener are each content.
    async fn meet(callers: &[&str], listeners: &[&str]) -> (bool, bool) {
        let (mut near, mut far) = duplex(256);
        let caller = async move { call(&mut near, &keys(callers)).await.is_ok() };
        tokio::join!(caller, async move { answer(&mut far, &keys(listeners)).await.is_ok() })
    }

    #[tokio::test]
    async fn the_callers_first_secret_must_be_one_of_the_listeners() {
        assert_eq!(meet(&["new", "old"], &["old", "new"]).await, (true, true));
        assert_eq!(meet(&[], &[]).await, (true, true));
        assert_eq!(meet(&["new", "old"], &["old"]).await, (false, false));
        assert_eq!(meet(&[], &["old"]).await, (false, false));
        assert_eq!(meet(&["old"], &[]).await, (false, true));
    }

    #[tokio::test]
    async fn a_listener_without_the_secret_can_neither_echo_a_proof_nor_use_it_elsewhere() {
        let ((mut near, mut far), secret) = (duplex(256), keys(&["secret"]));
        let impostor = async {
            let theirs = opening(&mut far).await.unwrap();
            send(&mut far, &[&[Reply::Challenge as u8], &theirs]).await.unwrap();
            let proof = receive(&mut far).await.unwrap();
            send(&mut far, &[&[Reply::Accepted as u8], &proof]).await.unwrap();
            (theirs, proof)
        };
        let (outcome, (theirs, proof)) = tokio::join!(call(&mut near, &secret), impostor);
        assert!(outcome.is_err());

        let (mut near, mut far) = duplex(256);
        send(&mut near, &[OPENING, &theirs, &proof]).await.unwrap();
        assert!(answer(&mut far, &secret).await.unwrap_err().to_string().contains("another cluster secret"));
    }
}
