//! Connections with or without TLS, which close when the client stops reading.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use flotilla_cluster::security::{Acceptor, ServerTls, Socket, starts_tls};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::{TcpListener, TcpStream},
    time::{Sleep, sleep},
};

const USE_HTTPS: &[u8] = b"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\nContent-Length: 35\r\n\
    Connection: close\r\n\r\nThis port speaks TLS; use https://\n";

struct Connection {
    stream: TcpStream,
    patience: Duration,
    /// Runs while the socket takes no bytes.
    stall: Option<Pin<Box<Sleep>>>,
}

pub fn accept(listener: TcpListener, tls: Option<ServerTls>, patience: Duration) -> Acceptor {
    Acceptor::new(listener, move |stream, _| open(Connection { stream, patience, stall: None }, tls.clone()))
}

async fn open(mut connection: Connection, tls: Option<ServerTls>) -> io::Result<Socket> {
    let Some(tls) = tls else { return Ok(Socket::new(connection)) };
    if starts_tls(&connection.stream).await? {
        return tls.accept(connection).await;
    }
    connection.write_all(USE_HTTPS).await?;
    connection.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the answer.
    tokio::io::copy(&mut connection, &mut tokio::io::sink()).await?;
    Err(io::Error::other("the client does not use TLS"))
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        let patience = self.patience;
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
