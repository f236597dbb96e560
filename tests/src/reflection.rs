//! Calls made by name, as grpcurl makes them, so that a test can cover every call that a node lists.

use caseledger_proto as pb;
use caseledger_shared::refusal::Result;
use futures_util::StreamExt;
use prost::Message;
use prost_types::FileDescriptorProto;
use tonic::{Request, Status, client::Grpc};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::{client::Client, process::Node, soon};

async fn ask(node: &Node, question: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest { host: String::new(), message_request: Some(question) };
    let mut client = ServerReflectionClient::new(node.dial.endpoint(&node.url).unwrap().connect_lazy());
    let mut answers = client.server_reflection_info(tokio_stream::iter([request])).await.unwrap().into_inner();
    answers.message().await.unwrap().unwrap().message_response.unwrap()
}

/// Every call of caseledger's own that the node lists, as `Service/Call`. It asks with no token.
pub async fn list_calls(node: &Node) -> Vec<String> {
    let MessageResponse::ListServicesResponse(list) = ask(node, MessageRequest::ListServices(String::new())).await
    else {
        panic!()
    };
    let mut calls = Vec::new();
    for (full_name, name) in
        list.service.iter().filter_map(|service| Some((&service.name, service.name.strip_prefix("caseledger.v1.")?)))
    {
        let MessageResponse::FileDescriptorResponse(files) =
            ask(node, MessageRequest::FileContainingSymbol(full_name.clone())).await
        else {
            panic!()
        };
        let file = FileDescriptorProto::decode(&files.file_descriptor_proto[0][..]).unwrap();
        let service = file.service.iter().find(|service| service.name() == name).unwrap();
        calls.extend(service.method.iter().map(|method| format!("{name}/{}", method.name())));
    }
    calls
}

/// Opens the call with one request.
pub async fn open_call<T: Message + Default + 'static>(
    client: &Client,
    call: &str,
    request: impl Message + 'static,
) -> Result<tonic::Streaming<T>, Status> {
    let mut grpc = Grpc::new(client.channel.clone());
    grpc.ready().await.unwrap();
    let path = format!("/caseledger.v1.{call}").parse().unwrap();
    Ok(grpc
        .streaming(Request::new(tokio_stream::iter([request])), path, pb::ClientCodec::default())
        .await?
        .into_inner())
}

/// Makes the call with an empty request, and returns its first answer.
pub async fn call_blindly(client: &Client, call: &str) -> Result<(), Status> {
    soon(call, open_call::<()>(client, call, ()).await?.next()).await.unwrap_or(Ok(()))
}
