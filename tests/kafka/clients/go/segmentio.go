package main

import (
	"context"
	"log"
	"time"

	"github.com/segmentio/kafka-go"
)

func kafkaGoProduce(job job) {
	writer := &kafka.Writer{Addr: kafka.TCP(job.brokers...), Topic: job.topic, RequiredAcks: kafka.RequireAll}
	var messages []kafka.Message
	eachInputRecord(func(in record) {
		messages = append(messages, kafka.Message{Key: toBytes(in.Key), Value: toBytes(in.Value)})
	})
	must(writer.WriteMessages(context.Background(), messages...))
	must(writer.Close())
}

func kafkaGoConsume(job job) {
	reader := kafka.NewReader(kafka.ReaderConfig{
		Brokers:     job.brokers,
		Topic:       job.topic,
		GroupID:     job.options["group"],
		MaxWait:     500 * time.Millisecond,
		ErrorLogger: kafka.LoggerFunc(log.Printf),
	})
	for ctx := untilEndOfInput(); ctx.Err() == nil; {
		in, err := reader.FetchMessage(ctx)
		if ctx.Err() != nil {
			break
		}
		must(err)
		must(reader.CommitMessages(context.Background(), in))
		emit(record{int32(in.Partition), in.Offset, in.Time.UnixMilli(), toText(in.Key), toText(in.Value), []header{}})
	}
	must(reader.Close())
}
