"""Stands in for gRPC. Messages travel as bytes, and may be slow, lost or delivered twice."""

import asyncio
from contextlib import aclosing
from functools import partial

import grpc
from google.protobuf.message_factory import GetMessageClass

from service_kit.callers import Caller
from service_kit.errors import RuntallyError

_END = object()


def _error(status, details):
    empty = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode[status], empty, empty, details)


class Address:
    """Where a service listens while its process lives."""

    def __init__(self):
        self.process = self.service = None
        # The processes that cannot reach it.
        self.cut_off = []

    def listen(self, process, service):
        self.process, self.service = process, service

    def is_open_to(self, caller):
        return self.process and self.process.alive and caller not in self.cut_off


class Channel:
    """The part of `grpc.aio.Channel` that stubs use."""

    def __init__(self, world, address, reliable=False, repeats=False):
        self.world = world
        self.address = address
        self.reliable = reliable
        self._repeats = repeats and not reliable

    def unary_unary(self, path, request_serializer=None, response_deserializer=None, **_):
        async def ask(request, timeout=None, **_):
            call = self._send(path, request_serializer, response_deserializer, request, timeout)
            try:
                return await call.read()
            finally:
                call.cancel()

        return ask

    def unary_stream(self, path, request_serializer=None, response_deserializer=None, **_):
        return partial(self._send, path, request_serializer, response_deserializer)

    def stream_stream(self, path, request_serializer=None, response_deserializer=None, **_):
        return partial(_Call, self, path, request_serializer, response_deserializer)

    def maybe_repeat(self, path, raw):
        """As a proxy does that tries again. Nobody reads the second answer."""
        if self._repeats and self.world.strikes("repeated message", path):
            call = _Call(self, path, None, None)
            self.world.after(self.world.random.uniform(0, 0.5), call.send, raw, _END)

    def _send(self, path, serialize, parse, request, timeout=None, **_):
        call = _Call(self, path, serialize, parse, timeout)
        call.send_request(request)
        return call


class _Call:
    def __init__(self, channel, path, serialize, parse, timeout=None, **_):
        self._channel = channel
        self._world = channel.world
        self._caller = self._world.process
        self._path = path
        self._name = path.rpartition("/")[2]
        self._serialize = serialize or bytes
        self._parse = parse
        self._requests, self._responses = asyncio.Queue(), asyncio.Queue()
        # When the last message in each direction arrives, since a stream keeps its order.
        self._arrivals = {}
        self._handler = None
        self._ending = None
        self._caller.on_exit.append(self.cancel)
        if timeout:
            self._world.after(timeout, self._end, _error("DEADLINE_EXCEEDED", "too late"))

    async def write(self, request):
        if self.done():
            raise asyncio.InvalidStateError("the call has ended")
        self.send_request(request)

    async def done_writing(self):
        self.send(_END)

    async def read(self):
        item = self._ending if self.done() and self._responses.empty() else None
        item = item or await self._responses.get()
        if isinstance(item, Exception):
            raise item
        return grpc.aio.EOF if item is _END else self._parse(item[0])

    async def __aiter__(self):
        while (response := await self.read()) is not grpc.aio.EOF:
            yield response

    async def code(self):
        return grpc.StatusCode.OK if self._ending is _END else self._ending.code()

    def done(self):
        return self._ending is not None

    def cancel(self):
        if not self.done():
            self._end(_error("CANCELLED", "cancelled"))

    def send_request(self, request):
        raw = self._serialize(request)
        self._channel.maybe_repeat(self._path, raw)
        self.send(raw)

    def send(self, *items):
        for item in items:
            self._carry(self._reach_server, item)

    def _carry(self, arrive, item):
        world, unreliable = self._world, not self._channel.reliable
        slow = unreliable and world.strikes("slow message", self._name)
        delay = world.random.uniform(0, 0.3 if slow else 0.001)
        delay = max(delay, self._arrivals.get(arrive.__name__, 0) + 1e-6 - world.now)
        self._arrivals[arrive.__name__] = world.now + delay
        if unreliable and world.strikes("dropped message", self._name):
            arrive, item = self._end, _error("UNAVAILABLE", "the connection broke")
        world.after(delay, arrive, item)

    def _reach_server(self, item):
        address = self._channel.address
        if self.done():
            return
        if not address.is_open_to(self._caller):
            self._end(_error("UNAVAILABLE", "no connection"))
            return
        self._requests.put_nowait(item)
        if self._handler is None:
            self._handler = address.process.spawn(self._serve(address.service))
            address.process.on_exit.append(self._server_gone)

    def _server_gone(self):
        if not self.done():
            self._world.after(0.001, self._end, _error("UNAVAILABLE", "the server is gone"))

    def _reach_caller(self, item):
        if not isinstance(item, tuple):
            self._end(item)
        elif not self.done():
            self._responses.put_nowait(item)

    def _end(self, ending):
        if not self.done():
            self._ending = ending
            self._responses.put_nowait(ending)
            if self._handler:
                self._handler.cancel()

    async def _serve(self, service):
        method = service.descriptor.methods_by_name[self._name]
        parse = GetMessageClass(method.input_type).FromString

        async def requests():
            while (raw := await self._requests.get()) is not _END:
                yield parse(raw)

        def respond(response):
            self._carry(self._reach_caller, (response.SerializeToString(),))

        request = requests() if method.client_streaming else parse(self._requests.get_nowait())
        try:
            answer = getattr(service.servicer, self._name)(request, Caller())
            if not method.server_streaming:
                respond(await answer)
                return
            async with aclosing(answer):
                async for response in answer:
                    respond(response)
            ending = _END
        except RuntallyError as error:
            ending = _error(error.status, str(error))
        except grpc.RpcError as error:
            ending = error
        except Exception as error:
            self._world.found_bug(error)
            ending = _error("INTERNAL", "a bug")
        self._carry(self._reach_caller, ending)
