import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.BufferedReader;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.reflect.InvocationTargetException;
import java.net.InetAddress;
import java.net.Socket;
import java.net.SocketException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.Map;
import java.util.Queue;
import org.apache.kafka.common.message.ApiMessageType;
import org.apache.kafka.common.message.FetchResponseData;
import org.apache.kafka.common.message.RequestHeaderData;
import org.apache.kafka.common.message.ResponseHeaderData;
import org.apache.kafka.common.protocol.ApiMessage;
import org.apache.kafka.common.protocol.ByteBufferAccessor;
import org.apache.kafka.common.protocol.MessageUtil;
import org.apache.kafka.common.record.internal.MemoryRecords;

/**
 * Carries requests, written as JSON, to a broker on loopback, using Kafka's own generated codecs.
 *
 * <p>Each line of standard input is a command, and gets one line in answer. Every command has an {@code op} and names
 * a {@code connection}.
 *
 * <ul>
 *   <li>{@code send} takes {@code port}, {@code key}, {@code version} and {@code body}. The header says
 *       {@code claimed}, where that is given, and such a request is expected to be answered in version 0.
 *       {@code silent} says that no response is due.
 *   <li>{@code receive} gives the next {@code response}, or else the {@code outcome}.
 *   <li>{@code close} closes the connection, which the next {@code send} opens again.
 * </ul>
 */
public final class Relay {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final int PATIENCE_MS = 20_000;

    private record Awaited(ApiMessageType api, short version, int correlationId) {}

    private record Connection(Socket socket, Queue<Awaited> awaited) {}

    private final Map<String, Connection> connections = new HashMap<>();
    private int correlationId;

    public static void main(String[] args) throws Exception {
        var relay = new Relay();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            System.out.writeBytes(JSON.writeValueAsBytes(relay.obey(JSON.readTree(line))));
            System.out.println();
        }
    }

    private ObjectNode obey(JsonNode command) throws ReflectiveOperationException {
        String name = command.get("connection").asText();
        ObjectNode answer = JSON.createObjectNode();
        try {
            switch (command.get("op").asText()) {
                case "send" -> send(name, command);
                case "receive" -> receive(name, answer);
                case "close" -> close(name);
                default -> throw new IllegalArgumentException("no such op");
            }
        } catch (InvocationTargetException error) {
            answer.put("error", error.getCause().toString());
        } catch (IOException | RuntimeException error) {
            answer.put("error", error.toString());
        }
        return answer;
    }

    private void send(String name, JsonNode command) throws IOException, ReflectiveOperationException {
        var api = ApiMessageType.fromApiKey(command.get("key").shortValue());
        short version = command.get("version").shortValue();
        var request = (ApiMessage) converter(api.newRequest())
                .getMethod("read", JsonNode.class, short.class)
                .invoke(null, command.get("body"), version);
        boolean pretends = command.hasNonNull("claimed");
        var header = new RequestHeaderData()
                .setRequestApiKey(api.apiKey())
                .setRequestApiVersion(pretends ? command.get("claimed").shortValue() : version)
                .setClientId("relay")
                .setCorrelationId(++correlationId);
        ByteBuffer head = MessageUtil.toByteBufferAccessor(header, api.requestHeaderVersion(version)).buffer();
        ByteBuffer body = MessageUtil.toByteBufferAccessor(request, version).buffer();
        int size = head.remaining() + body.remaining();

        if (!connections.containsKey(name)) {
            var socket = new Socket(InetAddress.getLoopbackAddress(), command.get("port").intValue());
            socket.setSoTimeout(PATIENCE_MS);
            socket.setTcpNoDelay(true);
            connections.put(name, new Connection(socket, new ArrayDeque<>()));
        }
        Connection connection = connections.get(name);
        if (!command.path("silent").asBoolean()) {
            connection.awaited().add(new Awaited(api, pretends ? 0 : version, correlationId));
        }
        try {
            connection.socket().getOutputStream().write(
                    ByteBuffer.allocate(4 + size).putInt(size).put(head).put(body).array());
        } catch (SocketException closedByBroker) {
            // The next receive reports it.
        }
    }

    private void receive(String name, ObjectNode answer) throws IOException, ReflectiveOperationException {
        Connection connection = connections.get(name);
        Awaited awaited = connection.awaited().remove();
        try {
            var input = new DataInputStream(connection.socket().getInputStream());
            byte[] frame = new byte[input.readInt()];
            input.readFully(frame);
            answer.set("response", decode(ByteBuffer.wrap(frame), awaited));
        } catch (EOFException | SocketException closed) {
            answer.put("outcome", "connection closed");
            close(name);
        } catch (IOException | RuntimeException error) {
            answer.put("outcome", "unreadable: " + error);
            close(name);
        }
    }

    private static JsonNode decode(ByteBuffer frame, Awaited awaited) throws IOException, ReflectiveOperationException {
        var bytes = new ByteBufferAccessor(frame);
        var header = new ResponseHeaderData(bytes, awaited.api().responseHeaderVersion(awaited.version()));
        if (header.correlationId() != awaited.correlationId()) {
            throw new IOException("the response is to another request");
        }
        ApiMessage response = awaited.api().newResponse();
        response.read(bytes, awaited.version());
        if (frame.hasRemaining()) {
            throw new IOException(frame.remaining() + " bytes follow the response");
        }
        var json = (JsonNode) converter(response)
                .getMethod("write", response.getClass(), short.class)
                .invoke(null, response, awaited.version());
        if (response instanceof FetchResponseData fetched) {
            addRecords(fetched, json);
        }
        return json;
    }

    /** Kafka's converter writes all records as empty. */
    private static void addRecords(FetchResponseData fetched, JsonNode json) {
        var topics = json.get("responses").elements();
        for (var topic : fetched.responses()) {
            var partitions = topics.next().get("partitions").elements();
            for (var partition : topic.partitions()) {
                var target = (ObjectNode) partitions.next();
                if (partition.records() instanceof MemoryRecords records) {
                    target.put("records", MessageUtil.byteBufferToArray(records.buffer()));
                }
            }
        }
    }

    private void close(String name) throws IOException {
        Connection connection = connections.remove(name);
        if (connection != null) {
            connection.socket().close();
        }
    }

    private static Class<?> converter(ApiMessage message) throws ClassNotFoundException {
        return Class.forName(message.getClass().getName() + "JsonConverter");
    }
}
