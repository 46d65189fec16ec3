//! Servers and proxies that can never work. Each gives `LockError::Setup`, naming what it lacks.

use test_support::Redis;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::assert_connect_error;

/// What a proxy does with the bytes that it has read from its client.
enum Action {
    Forward(Vec<u8>),
    Reply(&'static str),
    Close,
}

/// Returns the URL of a proxy to `redis`.
async fn start_proxy(redis: &Redis, select_action: fn(&[u8]) -> Action) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, address) =
        (format!("redis://{}", listener.local_addr().unwrap()), redis.get_address());
    let relay = move |mut client: TcpStream, address: String| async move {
        let mut server = TcpStream::connect(address).await?;
        let (mut request, mut reply) = (vec![0; 1 << 20], vec![0; 1 << 20]);
        loop {
            tokio::select! {
                length = client.read(&mut request) => match length? {
                    0 => return std::io::Result::Ok(()),
                    length => match select_action(&request[..length]) {
                        Action::Forward(bytes) => server.write_all(&bytes).await?,
                        Action::Reply(text) => client.write_all(text.as_bytes()).await?,
                        Action::Close => return Ok(()),
                    },
                },
                length = server.read(&mut reply) => match length? {
                    0 => return Ok(()),
                    length => client.write_all(&reply[..length]).await?,
                },
            }
        }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, address.clone()));
        }
    });
    url
}

fn find_text(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

/// Applies `action` to `HELLO`, and forwards other commands.
fn intercept_hello(request: &[u8], action: Action) -> Action {
    find_text(request, "HELLO").map_or(Action::Forward(request.to_vec()), |_| action)
}

#[tokio::test]
async fn proxy_that_closes_connection_on_hello_lacks_resp3() {
    let redis = Redis::start();
    let url = start_proxy(&redis, |request| intercept_hello(request, Action::Close)).await;
    assert_connect_error(&url, "needs RESP3").await;
}

#[tokio::test]
async fn proxy_that_rejects_hello_lacks_resp3() {
    let redis = Redis::start();
    for select_action in [
        |request: &_| intercept_hello(request, Action::Reply("-unsupported command 'HELLO'\r\n")),
        |request: &_| intercept_hello(request, Action::Reply("-NOPROTO unsupported protocol\r\n")),
        |request: &_| intercept_hello(request, Action::Reply("-ERR syntax error\r\n")),
    ] {
        assert_connect_error(&start_proxy(&redis, select_action).await, "needs RESP3").await;
    }
}

#[tokio::test]
async fn proxy_that_closes_every_connection_is_an_outage() {
    let redis = Redis::start();
    let result = tower_lock::Locker::connect(&start_proxy(&redis, |_| Action::Close).await).await;
    assert!(matches!(result, Err(tower_lock::LockError::Unavailable { .. })), "{result:?}");
}

#[tokio::test]
async fn server_without_lua_struct_library_is_named() {
    let redis = Redis::start();
    let rename_library = |request: &[u8]| {
        let mut request = request.to_vec();
        while let Some(index) = find_text(&request, "struct.") {
            request[index] = b'S';
        }
        Action::Forward(request)
    };
    let remedy = assert_connect_error(&start_proxy(&redis, rename_library).await, "Lua").await;
    assert!(remedy.contains("'Struct'"), "{remedy}");
}

/// A plain server that has just started waits for the rest of the TLS probe. Only the end of the
/// stream keeps that from delaying the next connection by a timeout.
#[tokio::test]
async fn probe_for_tls_ends_its_stream_before_it_awaits_reply() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            if socket.read_u8().await.is_ok_and(|byte| byte == 0x16) {
                _ = socket.read_to_end(&mut Vec::new()).await;
                _ = socket.write_all(b"\x15\x03\x03").await;
            }
        }
    });
    assert_connect_error(&url, "accepts only TLS").await;
}
